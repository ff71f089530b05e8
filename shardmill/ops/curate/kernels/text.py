"""Turns UTF-8 into the hashes of its words. matching/words.py has the rules, and makes the tables.

A *code* stands for a folded character. Its low bits give the character's kind, such as LETTER, and
its high bits the code point. A *mark* is a punctuation mark, a sign or a symbol.
"""

import numpy as np

from shardmill.ops.curate.kernels import BASE, ONE, ZERO, U, kernel, mix

SPACE, LINE_END, QUOTE, PUNCTUATION, SIGN, SYMBOL, LETTER, DIGIT, UNSPACED = (
    U(1 << bit) for bit in range(9)
)
KIND_BITS = U(9)
MOST_CODES = 4  # that one character may fold to
WANTED = 255  # marks in `counts` a character that was met, but is not in the table yet
WORD = 12  # the weight of a word. A character of a script with no spaces weighs less

_BLANK, _MARK = SPACE | LINE_END, PUNCTUATION | SIGN | SYMBOL
_IN_WORD, _END = LETTER | DIGIT, U(0)
_BETWEEN_WORDS = _BLANK | QUOTE | _MARK
_MOST_PUNCTUATION = 5  # prose has no more marks than this between two words
_LONGEST_WORD = U(24)  # characters. The rest of a longer word is cut into pieces.
_PIECE = U(8)  # characters in such a piece, or in a word of symbols


@kernel
def hash_words(
    data: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    table: np.ndarray,
    counts: np.ndarray,
    with_symbols: bool,
    words: np.ndarray,
    weights: np.ndarray,
    edges: np.ndarray,
) -> bool:
    """Fill `words`, `weights` and `edges` with the words of the texts in `data`.

    If `table` lacks some characters, mark them as WANTED and return False. The caller adds them,
    and calls again.
    """
    n, knows_all, ascii_codes = ZERO, True, table[:128, 0].copy()
    for text in range(len(starts)):
        edges[text] = n
        codes, knows = fold(data[starts[text] : stops[text]], ascii_codes, table, counts)
        knows_all &= knows
        at = ONE
        while knows_all:
            start, kinds = at, ZERO
            while codes[at] & _BETWEEN_WORDS:
                kinds, at = kinds | codes[at], at + ONE
            if (
                with_symbols
                and kinds & _MARK
                and (kinds & SYMBOL or _has_meaning(codes, start, at))
            ):
                n = _hash_symbols(codes, start, at, words, weights, n)
            if codes[at] == _END:
                break
            if codes[at] & UNSPACED:
                words[n], weights[n] = codes[at], unspaced_weight(codes[at] >> KIND_BITS)
                n, at = n + ONE, at + ONE
                continue
            word = ZERO
            stop = at + (_PIECE if codes[at - ONE] & _IN_WORD else _LONGEST_WORD)
            while codes[at] & _IN_WORD and at < stop:
                word, at = (word ^ codes[at]) * BASE, at + ONE
            words[n], weights[n] = word, WORD
            n += ONE
    edges[-1] = n
    for number in range(n):
        words[number] = mix(words[number])
    return knows_all


@kernel
def fold(
    data: np.ndarray, ascii_codes: np.ndarray, table: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return a text's codes, with an _END on each side, and whether all were in the table."""
    codes, knows_all = np.empty(2 * len(data) + 2, np.uint32), True
    at, stop, n = ZERO, U(len(data)), ONE
    while at < stop:
        if data[at] < 0x80:
            codes[n] = ascii_codes[data[at]]
            n, at = n + ONE, at + ONE
            continue
        second = data[at + ONE] if at + ONE < stop else 0
        third = data[at + U(2)] if at + U(2) < stop else 0
        fourth = data[at + U(3)] if at + U(3) < stop else 0
        point, size = decode_character(np.int64(data[at]), second, third, fourth)
        if counts[point] == 0 or counts[point] == WANTED:
            counts[point], knows_all = WANTED, False
        else:
            for nth in range(counts[point] - 1):
                codes[n] = table[point, nth]
                n += ONE
        at += U(size)
    codes[0] = codes[n] = _END
    return codes, knows_all


@kernel
def decode_character(first: int, second: int, third: int, fourth: int) -> tuple[int, int]:
    """Decode one character that is not ASCII. Return it and its size. A bad byte is a space."""
    if second & 0xC0 != 0x80 or not 0xC2 <= first <= 0xF4:
        return 32, 1
    if first < 0xE0:
        return (first & 0x1F) << 6 | second & 0x3F, 2
    point = (first & 0x0F) << 12 | (second & 0x3F) << 6 | third & 0x3F
    if third & 0xC0 != 0x80:
        return 32, 1
    if first < 0xF0:
        return point if point >= 0x800 else 32, 3
    point = point << 6 | fourth & 0x3F
    return (point, 4) if fourth & 0xC0 == 0x80 and 0x10000 <= point < 0x110000 else (32, 1)


@kernel
def unspaced_weight(point: np.uint64) -> int:
    """Weigh a character. One word is about four of Thai or Khmer, two kana, or 1.5 of Han."""
    if point < 0x3000:
        return WORD // 4
    return WORD // 2 if point < 0x3400 else WORD * 2 // 3


@kernel
def _has_meaning(codes: np.ndarray, start: np.uint64, stop: np.uint64) -> bool:
    """Tell whether the punctuation between two words means something, as in "-5" or "1.5"."""
    marks, before, after = 0, codes[start - ONE], codes[stop]
    for at in range(start, stop):
        marks += codes[at] & _MARK != 0
    is_sign = codes[stop - ONE] & SIGN and after & _IN_WORD
    if is_sign and (codes[stop - U(2)] & _BLANK or codes[stop - U(2)] == _END):
        return True
    return marks > _MOST_PUNCTUATION or before & after & DIGIT != 0 or before | after == _END


@kernel
def _hash_symbols(
    codes: np.ndarray,
    start: np.uint64,
    stop: np.uint64,
    words: np.ndarray,
    weights: np.ndarray,
    n: np.uint64,
) -> np.uint64:
    """Add a word for each run of marks, after the first `n` words. Return the new `n`."""
    size, spaces, follows_mark = _PIECE, ZERO, False
    for at in range(start, stop):
        code = codes[at]
        if code & _BLANK:
            size, spaces = _PIECE, spaces + ONE
            follows_mark &= code & SPACE != 0
        elif code & _MARK:
            if size == _PIECE:
                # A drawing, such as a maze, may differ from another in its wide spaces alone.
                words[n], weights[n] = spaces << U(32) if follows_mark and spaces > 1 else ZERO, 0
                n, size = n + ONE, ZERO
            words[n - ONE] = (words[n - ONE] ^ code) * BASE
            size, spaces, follows_mark = size + ONE, ZERO, True
    return n
