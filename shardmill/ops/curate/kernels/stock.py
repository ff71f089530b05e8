"""Counts the seeds of the test items, to find the stock ones and those that are worth indexing.

`seeds` are the keys and lengths that `runs.seeds_of` returns. `fields` has a row for each field to
go through: its first word, its end, and its file. Seeds are counted within their file, by their
*file key*, which is the seed's key plus the file's number.

A word may be only two bytes of text. So, to save memory, these loops make as few arrays as they can
that have an entry for each word.
"""

import numpy as np

from shardmill.ops.curate.kernels import U, kernel

Seeds = tuple[np.ndarray, np.ndarray]


@kernel
def file_keys_of(seeds: Seeds, fields: np.ndarray) -> np.ndarray:
    """Return the file key of each seed in these fields. This overwrites the seeds' keys."""
    keys, lengths = seeds
    count = 0
    for start, stop, file in fields:
        for at in range(start, stop):
            if lengths[at]:
                keys[count] = keys[at] + U(file)
                count += 1
    return keys[:count]


@kernel
def repeated(file_keys: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray]:
    """Return those of the sorted keys that occur at least `least` times, and their counts."""
    counts, found, start = np.empty(len(file_keys) // least, np.int32), 0, 0
    for at in range(1, len(file_keys) + 1):
        if at == len(file_keys) or file_keys[at] != file_keys[start]:
            if at - start >= least:
                file_keys[found], counts[found] = file_keys[start], at - start
                found += 1
            start = at
    return file_keys[:found].copy(), counts[:found].copy()


@kernel
def _index_of(key: np.uint64, file_keys: np.ndarray) -> int:
    """Return the index of a key among the sorted keys, or -1."""
    number = np.searchsorted(file_keys, key)
    return int(number) if number < len(file_keys) and file_keys[number] == key else -1


@kernel
def count_items(
    file_keys: np.ndarray,
    seeds: Seeds,
    fields: np.ndarray,
    items: np.ndarray,
    is_counted: np.ndarray,
) -> np.ndarray:
    """Count the items that have each seed. An item counts if its first field with the seed does."""
    keys, lengths = seeds
    counts, last_items = np.zeros(len(file_keys), np.int32), np.full(len(file_keys), -1, np.int32)
    for field, (start, stop, file) in enumerate(fields):
        for at in range(start, stop):
            number = _index_of(keys[at] + U(file), file_keys) if lengths[at] else -1
            if number >= 0 and last_items[number] != items[field]:
                last_items[number] = items[field]
                counts[number] += is_counted[field]
    return counts


@kernel
def choose_seeds(
    common: tuple[np.ndarray, np.ndarray, np.ndarray],
    seeds: Seeds,
    fields: np.ndarray,
    needs_seed: np.ndarray,
    most_places: int,
    is_stock_word: np.ndarray,
) -> np.ndarray:
    """Tell for each word whether to index its seed, and mark the words of stock seeds.

    `common` has the file keys that repeat, their counts, and which are stock. A seed that occurs
    more than `most_places` times is indexed only if it is the rarest of a field that needs one.
    """
    file_keys, counts, is_stock_seed = common
    keys, lengths = seeds
    is_indexed = np.zeros(len(keys), np.bool_)
    for field, (start, stop, file) in enumerate(fields):
        rarest, least = -1, 0
        for at in range(start, stop):
            if not lengths[at]:
                continue
            number = _index_of(keys[at] + U(file), file_keys)
            count = counts[number] if number >= 0 else 1
            if number >= 0 and is_stock_seed[number]:
                is_stock_word[at : at + lengths[at]] = True
            is_indexed[at] = count <= most_places
            if rarest < 0 or count < least or (count == least and keys[at] < keys[rarest]):
                rarest, least = at, count
        if rarest >= 0 and needs_seed[field]:
            is_indexed[rarest] = True
    return is_indexed
