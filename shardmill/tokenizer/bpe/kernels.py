"""The loops of our BPE engine. They use unsigned indices, so numba need not test for negative ones.

`text` holds the UTF-8 of many texts, and `tokens` their ids. `edges` says where each text begins.
`pairs` is a hash table of merges, and `made` has the id that each merge makes, by rank.
"""

import numpy as np

from shardmill.jit import light_kernel, load_8, prefetch
from shardmill.tokenizer.bpe.rules import DIGIT, ID_BITS, NO_RANK

U = np.uint64
ONE, TWO = U(1), U(2)

WALL = 2  # in `begins`, which has 1 where a piece begins. No merge of any stage crosses a wall
# A row of the cache is one line of the processor's: four words of key, and eight halves of value.
# The key is a piece and then its length. The value is its tokens and then their count.
KEY_BYTES, CACHED_TOKENS, CACHE_BITS = 32, 7, 18
_AFTER_WALL = np.uint32(1 << 31)  # marks a first-stage token
_SHORT = U(48)  # among so few candidates, a search is faster than a tree
_PLACE_BITS = U(40)
_NO_MERGE = U(NO_RANK) << _PLACE_BITS
_ODD = U(0x9E3779B97F4A7C15), U(0xBF58476D1CE4E5B9), U(0x94D049BB133111EB), U(0xD6E8FEB86659FD93)
# For each length, the masks that keep so many bytes of a key's words.
_MASKS = (np.tri(KEY_BYTES, k=-1, dtype=np.uint8) * np.uint8(255)).view(np.uint64)


@light_kernel
def _character(text: np.ndarray, at: U) -> tuple[U, U]:
    """Return the code point that begins here, and the place after it."""
    lead = U(text[at])
    if lead < 0x80:
        return lead, at + ONE
    size = U(2 + (lead >= 0xE0) + (lead >= 0xF0))
    code = lead & (U(0x7F) >> size)
    for more in range(at + ONE, at + size):
        code = code << U(6) | U(text[more] & 0x3F)
    return code, at + size


@light_kernel
def mark_pieces(text: np.ndarray, joins: np.ndarray, begins: np.ndarray) -> None:
    for at in range(ONE, U(len(begins))):
        begins[at] = not joins[text[at - ONE], text[at]]


@light_kernel
def mark_numbers(
    text: np.ndarray, edges: np.ndarray, kinds: np.ndarray, from_right: bool, begins: np.ndarray
) -> None:
    """Put walls around each run of numbers, and between its groups of three."""
    for number in range(len(edges) - 1):
        at, stop = U(edges[number]), U(edges[number + 1])
        while at < stop:
            code, after = _character(text, at)
            if kinds[code]:
                after = _mark_run(text, at, stop, kinds, from_right, begins)
            at = after


@light_kernel
def _mark_run(
    text: np.ndarray, start: U, stop: U, kinds: np.ndarray, from_right: bool, begins: np.ndarray
) -> U:
    """Mark the run of numbers that begins at `start`, and return its end."""
    end, count = start, 0
    while end < stop:
        code, after = _character(text, end)
        if not kinds[code]:
            break
        if not from_right and count % 3 == 0:
            begins[end] = WALL
        end, count = after, count + 1
    if from_right:
        count = 0
        for at in range(np.int64(end) - 1, np.int64(start), -1):
            if text[at] & 0xC0 != 0x80:
                count = count + 1 if kinds[_character(text, U(at))[0]] == DIGIT else 0
                if count and count % 3 == 0:
                    begins[at] = WALL
    begins[start] = begins[end] = WALL
    return end


@light_kernel
def _pair(left: int, right: int, size: int) -> tuple[U, U]:
    """Return two ids as one number, and its slot in a table whose size is a power of two."""
    pair = U(left) << U(ID_BITS) | U(right)
    return pair, (pair * _ODD[0]) >> U(32) & U(size - 1)


@light_kernel
def _find(pairs: np.ndarray, left: int, right: int) -> U:
    """Return the slot that has this pair's rank, or else an empty one, which has NO_RANK."""
    pair, slot = _pair(left, right, len(pairs))
    while pairs[slot] >> U(ID_BITS) != pair and pairs[slot] != NO_RANK:
        slot = (slot + ONE) & U(len(pairs) - 1)
    return slot


@light_kernel
def add_merges(merges: np.ndarray, pairs: np.ndarray) -> None:
    """Fill the table. As in `tokenizers`, a pair that is listed twice has its later rank."""
    for rank, (left, right, _) in enumerate(merges):
        pairs[_find(pairs, left, right)] = _pair(left, right, 1)[0] << U(ID_BITS) | U(rank)


@light_kernel
def _candidate(pairs: np.ndarray, left: int, right: int, place: U) -> U:
    """Return a number by which merges sort in the order of BPE: by rank, and then by place."""
    return (pairs[_find(pairs, left, right)] & U(NO_RANK)) << _PLACE_BITS | place


@light_kernel
def _replace(tree: np.ndarray, size: U, place: U, candidate: U) -> None:
    node = size + place
    tree[node] = candidate
    while size > _SHORT and node > ONE:
        candidate = min(candidate, tree[node ^ ONE])
        node >>= ONE
        tree[node] = candidate


@light_kernel
def _least(tree: np.ndarray, size: U) -> U:
    if size > _SHORT:
        return tree[1]
    least = _NO_MERGE
    for leaf in range(size, TWO * size - ONE):
        least = min(least, tree[leaf])
    return least


@light_kernel
def _merge(
    tokens: np.ndarray, pairs: np.ndarray, made: np.ndarray, tree: np.ndarray, spans: np.ndarray
) -> U:
    """Apply the merges of `made` to the tokens, move the result to the front, and return its size.

    A merged token stays in the first of its places, and `spans` has their number at both ends.
    The leaves of `tree` are each place's candidate, and each node is the least of its two children.
    So a merge costs only the tree's height, however long the word is.
    """
    size = U(len(tokens))
    for place in range(size - ONE):
        tree[size + place] = _candidate(pairs, tokens[place], tokens[place + ONE], U(place))
        spans[place] = 1
    tree[TWO * size - ONE], spans[size - ONE] = _NO_MERGE, 1
    if size > _SHORT:
        for node in range(len(tokens) - 1, 0, -1):
            tree[node] = min(tree[2 * node], tree[2 * node + 1])
    while True:
        least = _least(tree, size)
        rank, at = least >> _PLACE_BITS, least % (ONE << _PLACE_BITS)
        if rank >= U(len(made)):
            break
        right = at + spans[at]
        after = right + spans[right]
        tokens[at] = token = made[rank]
        spans[at] = spans[after - ONE] = after - at
        _replace(tree, size, right, _NO_MERGE)
        onward = _candidate(pairs, token, tokens[after], at) if after < size else _NO_MERGE
        _replace(tree, size, at, onward)
        if at:
            before = at - spans[at - ONE]
            _replace(tree, size, before, _candidate(pairs, tokens[before], token, before))
    at = count = U(0)
    while at < size:
        tokens[count] = tokens[at]
        at, count = at + spans[at], count + ONE
    return count


@light_kernel
def _spell(
    piece: np.ndarray, byte_ids: np.ndarray, character_ids: np.ndarray, tokens: np.ndarray
) -> U:
    """Write the ids that a piece starts as, and return their number."""
    at = count = U(0)
    while at < len(piece):
        token, after = byte_ids[piece[at]], at + ONE
        if piece[at] >= 0xC0 and len(character_ids):
            code, end = _character(piece, at)
            if code < len(character_ids) and character_ids[code] >= 0:
                token, after = character_ids[code], end
        tokens[count] = token
        at, count = after, count + ONE
    return count


@light_kernel
def _key(text: np.ndarray, start: U, stop: U) -> tuple[tuple[U, U, U, U], U]:
    """Return a piece's key, and its row of the cache."""
    address, size = U(text.ctypes.data) + start, min(stop - start, U(KEY_BYTES - 1))
    a = load_8(address) & _MASKS[size, 0]
    b = load_8(address + U(8)) & _MASKS[size, 1]
    c = load_8(address + U(16)) & _MASKS[size, 2]
    d = load_8(address + U(24)) & _MASKS[size, 3] | size << U(56)
    mixed = a * _ODD[0] + b * _ODD[1] + c * _ODD[2] + d * _ODD[3]
    return (a, b, c, d), mixed >> U(64 - CACHE_BITS)


@light_kernel
def encode_pieces(
    text: np.ndarray,
    edges: np.ndarray,
    begins: np.ndarray,
    starts: np.ndarray,
    byte_ids: np.ndarray,
    character_ids: np.ndarray,
    pairs: np.ndarray,
    made: np.ndarray,
    tree: np.ndarray,
    spans: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    marks_walls: bool,
    tokens: np.ndarray,
) -> None:
    """Write the texts' first-stage tokens, and change `edges` to theirs.

    `starts` has each piece's start, and then the end of the last. `keys` and `values` are two views
    of the cache, in which a new piece replaces whatever was in its row.

    Keys and values are copied whole, so `text` and `tokens` must have room to spare at their ends.
    """
    piece = count = U(0)
    for number in range(1, len(edges)):
        while starts[piece] < U(edges[number]):
            # Most of the cache is in main memory, so ask for a row well before it is needed.
            ahead = min(piece + U(16), U(len(starts) - 2))
            row = _key(text, starts[ahead], starts[ahead + ONE])[1]
            prefetch(U(keys.ctypes.data) + row * U(64))

            at, end = starts[piece], starts[piece + ONE]
            (a, b, c, d), row = _key(text, at, end)
            fits = end - at < U(KEY_BYTES)
            differs = keys[row, 0] ^ a | keys[row, 1] ^ b | keys[row, 2] ^ c | keys[row, 3] ^ d
            if fits and not differs:
                for n in range(CACHED_TOKENS):
                    tokens[count + U(n)] = values[row, 8 + n]
                found = U(values[row, 8 + CACHED_TOKENS])
            else:
                spelled = _spell(text[at:end], byte_ids, character_ids, tokens[count:])
                found = _merge(tokens[count : count + spelled], pairs, made, tree, spans)
                if fits and found <= CACHED_TOKENS:
                    keys[row, 0], keys[row, 1], keys[row, 2], keys[row, 3] = a, b, c, d
                    for n in range(CACHED_TOKENS):
                        values[row, 8 + n] = tokens[count + U(n)]
                    values[row, 8 + CACHED_TOKENS] = found
            if marks_walls:
                tokens[count] |= _AFTER_WALL * (begins[at] == WALL)
            piece, count = piece + ONE, count + found
        edges[number] = count


@light_kernel
def add_links(tokens: np.ndarray, links: np.ndarray) -> None:
    """Set a bit for each two first-stage tokens with no wall between them."""
    for at in range(1, len(tokens)):
        if tokens[at] < _AFTER_WALL:
            bit = _pair(tokens[at - 1] & ~_AFTER_WALL, tokens[at], 8 * len(links))[1]
            links[bit >> U(3)] |= ONE << (bit & U(7))


@light_kernel
def encode_phrases(
    tokens: np.ndarray,
    edges: np.ndarray,
    links: np.ndarray,
    pairs: np.ndarray,
    made: np.ndarray,
    tree: np.ndarray,
    spans: np.ndarray,
) -> None:
    """Apply all the merges to first-stage tokens in place, and change `edges` to the result's.

    Two pairs may share a bit of `links`. That only makes a phrase longer than it need be.
    """
    at = count = U(0)
    for number in range(1, len(edges)):
        stop = U(edges[number])
        while at < stop:
            tokens[count] = last = tokens[at] & ~_AFTER_WALL
            at, end = at + ONE, count + ONE
            while at < stop and tokens[at] < _AFTER_WALL:
                bit = _pair(last, tokens[at], 8 * len(links))[1]
                if not links[bit >> U(3)] >> (bit & U(7)) & ONE:
                    break
                tokens[end] = last = tokens[at]
                at, end = at + ONE, end + ONE
            count += _merge(tokens[count:end], pairs, made, tree, spans) if end - count > 1 else ONE
        edges[number] = count
