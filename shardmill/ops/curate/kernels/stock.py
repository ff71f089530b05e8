"""Count the seeds of the test items, to find the stock ones and those that are worth indexing.

`seeds` are the keys and lengths that `runs.seeds_of` gives. `fields` has a row for each field to
go through: its first word, its end, and its file. Seeds are counted within their file. These loops
keep no further array by word, since a word may be two bytes of text.
"""

import numpy as np

from shardmill.ops.curate.kernels import U, kernel

Seeds = tuple[np.ndarray, np.ndarray]


@kernel
def names_of(seeds: Seeds, fields: np.ndarray) -> np.ndarray:
    """Return a number for each seed, which is the same for equal ones of one file.

    They are written over the keys.
    """
    (keys, lengths), count = seeds, 0
    for start, stop, file in fields:
        for at in range(start, stop):
            if lengths[at]:
                keys[count] = keys[at] + U(file)
                count += 1
    return keys[:count]


@kernel
def repeated(names: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray]:
    """Return those of the sorted `names` that occur at least so often, and how often."""
    counts, found, start = np.empty(len(names) // least, np.int32), 0, 0
    for at in range(1, len(names) + 1):
        if at == len(names) or names[at] != names[start]:
            if at - start >= least:
                names[found], counts[found] = names[start], at - start
                found += 1
            start = at
    return names[:found].copy(), counts[:found].copy()


@kernel
def _number_of(name: np.uint64, names: np.ndarray) -> int:
    """Return -1 if the sorted `names` lack it."""
    number = np.searchsorted(names, name)
    return int(number) if number < len(names) and names[number] == name else -1


@kernel
def votes_for(
    names: np.ndarray, seeds: Seeds, fields: np.ndarray, items: np.ndarray, is_voter: np.ndarray
) -> np.ndarray:
    """Count for each name the items whose first field with that seed is a voter."""
    keys, lengths = seeds
    votes, last_items = np.zeros(len(names), np.int32), np.full(len(names), -1, np.int32)
    for field, (start, stop, file) in enumerate(fields):
        for at in range(start, stop):
            number = _number_of(keys[at] + U(file), names) if lengths[at] else -1
            if number >= 0 and last_items[number] != items[field]:
                last_items[number] = items[field]
                votes[number] += is_voter[field]
    return votes


@kernel
def choose(
    common: tuple[np.ndarray, np.ndarray, np.ndarray],
    seeds: Seeds,
    fields: np.ndarray,
    needs_seed: np.ndarray,
    most_places: int,
    is_stock: np.ndarray,
) -> np.ndarray:
    """Tell for each word whether to index its seed, and mark the words of stock seeds.

    `common` has names, their counts, and which are stock. A seed with more than `most_places` is
    indexed only if it is the rarest of a field that needs one.
    """
    (names, counts, is_stock_name), (keys, lengths) = common, seeds
    is_kept = np.zeros(len(keys), np.bool_)
    for field, (start, stop, file) in enumerate(fields):
        rarest, least = -1, 0
        for at in range(start, stop):
            if not lengths[at]:
                continue
            number = _number_of(keys[at] + U(file), names)
            count = counts[number] if number >= 0 else 1
            if number >= 0 and is_stock_name[number]:
                is_stock[at : at + lengths[at]] = True
            is_kept[at] = count <= most_places
            if rarest < 0 or count < least or (count == least and keys[at] < keys[rarest]):
                rarest, least = at, count
        if rarest >= 0 and needs_seed[field]:
            is_kept[rarest] = True
    return is_kept
