"""Cuts text into words as spaCy's English tokenizer does, since the rules' limits assume its words.

White space cuts a text into *chunks*. Prefixes and suffixes, such as brackets and commas, are
peeled off a chunk one at a time, until a special case or a bare core is left. Unless the core is a
URL, it is then cut at its infixes, such as hyphens.

The result is `begins`, which is True at the first character of each word. In all of these loops,
`start` and `stop` are indices in `chars`, and `kinds` is the table of characters.py.
"""

import functools

import numpy as np

from shardmill.ops.curate.kernels import ONE, ZERO, U, light_kernel
from shardmill.ops.curate.web import characters as c
from shardmill.ops.curate.web.spans import extend, hash_of, hash_text
from shardmill.ops.curate.web.special_cases import UNITS, special_cases

_STOP, _COMMA, _COLON, _SLASH, _AT, _PLUS, _MINUS, _UNDERSCORE = map(ord, ".,:/@+-_")
_DOLLAR, _DEGREE, _ELLIPSIS, _EM_DASH = map(ord, "$°…—")
_APOSTROPHES, _ESSES, _SCALES, _BEFORE_PATH, _DOLLAR_LANDS = (
    tuple(map(ord, members)) for members in ("'’", "sS", "CFKcfk", "/?#", "AC")
)
_U, _S = map(ord, "US")
_CASED = c.LOWER | c.UPPER
_UNITS = np.array([hash_text(unit) for unit in [*UNITS.split(), *c.CURRENCIES]], np.uint64)
_LONGEST_UNIT = 4
_LONGEST_CASE = 12
_SLOT_SHIFT = U(64 - 14)  # the table of special cases has 2 ** 14 slots


@functools.cache
def case_table() -> np.ndarray:
    """Return a hash table of the special cases. A slot has one's hash, and a bit for each cut."""
    table = np.zeros((2 ** (64 - int(_SLOT_SHIFT)) + 1, 2), np.uint64)
    for words in special_cases():
        key = hash_text("".join(words))
        slot = key >> int(_SLOT_SHIFT)
        while table[slot, 0] not in (0, key):
            slot += 1
        table[slot] = key, sum(1 << len("".join(words[:nth])) for nth in range(len(words)))
    assert not table[-1].any()  # so every search ends
    return table


@light_kernel
def mark_words(
    chars: np.ndarray,
    kinds: np.ndarray,
    cases: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    begins: np.ndarray,
) -> None:
    """Fill `begins` within these spans. `cases` is the `case_table`."""
    for span in range(len(starts)):
        at, end = U(starts[span]), U(stops[span])
        begins[at:end] = False
        while at < end:
            if kinds[chars[at]] & c.SPACE:
                at += ONE
                continue
            start, key, begins[at] = at, ZERO, True
            while at < end and kinds[chars[at]] & c.LETTER:
                key, at = extend(key, chars[at]), at + ONE
            stem, stem_end = key, at
            while at < end and not kinds[chars[at]] & c.SPACE:
                key, at = extend(key, chars[at]), at + ONE

            # Most chunks are a plain word, perhaps with a comma or a full stop.
            if at == stem_end and not _cuts(cases, key):
                continue
            has_mark = start < stem_end == at - ONE and chars[stem_end] in (_COMMA, _STOP)
            is_suffix = has_mark and kinds[chars[stem_end - ONE]] & c.LOWER != 0
            if is_suffix and not _cuts(cases, key) | _cuts(cases, stem):
                begins[stem_end] = True
            else:
                _cut_chunk(chars, kinds, cases, np.int64(start), np.int64(at), begins)


@light_kernel
def _cut_chunk(
    chars: np.ndarray,
    kinds: np.ndarray,
    cases: np.ndarray,
    first: int,
    end: int,
    begins: np.ndarray,
) -> None:
    """Mark the words in the chunk from `first` to `end`."""
    start, stop = first, end
    while not _special_cuts(chars, cases, start, stop):
        prefix, suffix = _prefix(chars, kinds, start, stop), 0
        if not (prefix and _special_cuts(chars, cases, start + prefix, stop)):
            suffix = _suffix(chars, kinds, start + prefix, stop)
            if prefix and suffix and _special_cuts(chars, cases, start, stop - suffix):
                prefix = 0
        if not (prefix or suffix):
            break
        start, stop = start + prefix, stop - suffix
        if stop < end:
            begins[stop] = True
        if start == stop:
            break
        begins[start] = True

    cuts = _special_cuts(chars, cases, start, stop)
    if cuts:
        _set_cuts(cuts, start, stop, begins)
    elif _cut_infixes(chars, kinds, start, stop, begins) and _is_url(chars, kinds, start, stop):
        begins[start + 1 : stop] = False
    _join_special_cases(chars, cases, first, end, begins)


@light_kernel
def _cuts(cases: np.ndarray, key: np.uint64) -> np.int64:
    """Return the cuts of the special case with this hash, or 0 if there is none."""
    slot = key >> _SLOT_SHIFT
    while cases[slot, 0] != key and cases[slot, 0]:
        slot += ONE
    return np.int64(cases[slot, 1])


@light_kernel
def _special_cuts(chars: np.ndarray, cases: np.ndarray, start: int, stop: int) -> int:
    return _cuts(cases, hash_of(chars, start, min(stop, start + _LONGEST_CASE + 1)))


@light_kernel
def _set_cuts(cuts: int, start: int, stop: int, begins: np.ndarray) -> None:
    for at in range(start, stop):
        begins[U(at)] = cuts >> (at - start) & 1


@light_kernel
def _join_special_cases(
    chars: np.ndarray, cases: np.ndarray, start: int, end: int, begins: np.ndarray
) -> None:
    """Put together again the special cases that the rules took apart, as in "Smith/Mr."."""
    while start < end:
        key, words, cuts, stop = ZERO, 0, 0, start + 1
        if begins[start]:
            for at in range(start, min(start + _LONGEST_CASE, end)):
                key, words = extend(key, chars[at]), words + begins[at]
                if words > 1 and (at + 1 == end or begins[at + 1]) and _cuts(cases, key):
                    cuts, stop = _cuts(cases, key), at + 1
        if cuts:
            _set_cuts(cuts, start, stop, begins)
        start = stop


@light_kernel
def _prefix(chars: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> int:
    """Return the length of the prefix, or 0."""
    first, second = chars[start], chars[start + 1] if start + 1 < stop else 0
    if kinds[first] & c.PREFIX or (first == _PLUS and not kinds[second] & c.DIGIT):
        return 1
    if second == _DOLLAR and first in _DOLLAR_LANDS:
        return 2
    if first == _U and second == _S and start + 2 < stop and chars[start + 2] == _DOLLAR:
        return 3
    return _dots(chars, start, stop, 1)


@light_kernel
def _suffix(chars: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> int:
    """Return the length of the suffix, or 0."""
    if start == stop:
        return 0
    last = chars[stop - 1]
    second = chars[stop - 2] if stop - 2 >= start else 0
    third = chars[stop - 3] if stop - 3 >= start else 0
    if (last in _ESSES and second in _APOSTROPHES) or last == second == _ELLIPSIS:
        return 2
    if kinds[last] & c.SUFFIX:
        return 1
    if last == _STOP:
        # It stays after one capital, as in "J." and "U.S.", but not in "USA." or "20°C.".
        follows_capitals = kinds[second] & kinds[third] & c.UPPER
        follows_degrees = third == _DEGREE and second in _SCALES
        if kinds[second] & c.BEFORE_STOP or follows_capitals or follows_degrees:
            return 1
        return _dots(chars, stop - 1, start - 1, -1)
    for size in range(1, min(_LONGEST_UNIT + 1, stop - start)):
        if kinds[chars[stop - size - 1]] & c.DIGIT and not kinds[last] & c.DIGIT:
            key = hash_of(chars, stop - size, stop)
            for unit in _UNITS:
                if unit == key:
                    return size
    return 0


@light_kernel
def _dots(chars: np.ndarray, start: int, stop: int, step: int) -> int:
    """Return the length of the run of two or more full stops that goes from `start`, or 0."""
    at = start
    while at != stop and chars[at] == _STOP:
        at += step
    return abs(at - start) if abs(at - start) > 1 else 0


@light_kernel
def _cut_infixes(
    chars: np.ndarray, kinds: np.ndarray, start: int, stop: int, begins: np.ndarray
) -> bool:
    """Make a word of each infix. Return whether there was one."""
    at, has_infix = start + max(_dots(chars, start, stop, 1), 1), False
    while at < stop:
        size = 0 if kinds[chars[at]] & (c.LETTER | c.DIGIT) else _infix(chars, kinds, at, stop)
        if size:
            begins[at] = has_infix = True
            if at + size < stop:
                begins[at + size] = True
        at += max(size, 1)
    return has_infix


@light_kernel
def _infix(chars: np.ndarray, kinds: np.ndarray, at: int, stop: int) -> int:
    """Return the length of the infix that begins at a character other than the first, or 0."""
    char, following = chars[at], chars[at + 1] if at + 1 < stop else 0
    before, kind, after = kinds[chars[at - 1]], kinds[char], kinds[following]
    if kind & c.ICON or char == _ELLIPSIS:
        return 1
    if char == _STOP:
        joins_sentences = before & (c.LOWER | c.QUOTE) and after & (c.UPPER | c.QUOTE)
        return 1 if joins_sentences else _dots(chars, at, stop, 1)
    if char == _COMMA:
        return 1 if before & _CASED and after & _CASED else 0
    if kind & c.OPERATOR and before & c.DIGIT and (after & c.DIGIT or following == _MINUS):
        return 1
    if kind & (c.HYPHEN | c.SEPARATOR) and before & (_CASED | c.DIGIT):
        size, longest = 1, 3 if char == _MINUS else 2 if char == _EM_DASH else 1
        while size < longest and at + size < stop and chars[at + size] == char:
            size += 1
        return size if at + size < stop and kinds[chars[at + size]] & _CASED else 0
    return 0


@light_kernel
def _is_url(chars: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> bool:
    """Tell whether a host stands at the start, after a scheme such as "https://", or after "@"."""
    is_scheme = True  # all that came so far could be one
    for at in range(start, stop):
        char, host = chars[at], -1
        if at == start:
            host = start
        elif char == _AT:
            host = at + 1
        elif is_scheme and start + 2 <= at < stop - 3 and char == _COLON:
            host = at + 3 if chars[at + 1] == chars[at + 2] == _SLASH else -1
        if host >= 0 and _begins_with_host(chars, kinds, host, stop):
            return True
        if not (
            kinds[char] & (c.LETTER | c.DECIMAL) or char in (_PLUS, _MINUS, _STOP, _UNDERSCORE)
        ):
            is_scheme = False
    return False


@light_kernel
def _begins_with_host(chars: np.ndarray, kinds: np.ndarray, at: int, stop: int) -> bool:
    """Tell whether this is a domain or an IP address, with at most a port and a path after it."""
    labels, numbers = 0, 0
    while True:
        start, shared = at, c.LOWER | c.DIGIT  # the kinds that all of a label's characters have
        while at < stop and (kinds[chars[at]] & c.IN_HOST or chars[at] in (_MINUS, _UNDERSCORE)):
            shared &= kinds[chars[at]]
            at += 1
        if at == start or not kinds[chars[start]] & kinds[chars[at - 1]] & c.IN_HOST:
            return False
        labels, numbers = labels + 1, numbers + (shared & c.DIGIT != 0)
        if at == stop or chars[at] != _STOP:
            break
        at += 1
    is_domain = labels > 1 and shared & c.LOWER != 0 and at - start > 1
    if at < stop and chars[at] == _COLON:
        port = at = at + 1
        while at < stop and kinds[chars[at]] & c.DIGIT:
            at += 1
        if not 2 <= at - port <= 5:
            return False
    return (is_domain or labels == numbers == 4) and (at == stop or chars[at] in _BEFORE_PATH)
