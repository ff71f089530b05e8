"""The *probe*: texts on which engines are known to differ, or which may not survive a round trip.

Every tokenizer is tried on them, to find its traits and to check the fast engine.
"""

# Ranges of code points, from many writing systems.
_SCRIPTS = [
    (0x0001, 0x0250), (0x0300, 0x0500), (0x0590, 0x0700), (0x0870, 0x0980), (0x0E00, 0x0E60),
    (0x1100, 0x1200), (0x2000, 0x2190), (0x2580, 0x25A0), (0x3000, 0x3100), (0x4E00, 0x4E80),
    (0xAC00, 0xAC80), (0xFB00, 0xFB08), (0xFE00, 0xFE10), (0xFF00, 0xFF60), (0x1F600, 0x1F650),
]  # fmt: skip

PROBE = [
    "The quick brown fox jumps over the lazy dog. By the way, it is one of the best in the world.",
    "Hello, World! I'm sure they'll say we've DON'T, It'S, o'clock \u2019tis \u088f's",
    " leading space",
    "  two leading and two trailing  ",
    "a" + " " * 70 + "b\t\tc \n\n\n  d\r\ne\r\r\n \n  ",
    "\n",
    " ",
    "x",
    "1 12 123 1234 12345 3.14159 1,000,000 0x1F \u0663\u0664 \u00b2 \u00bd \u2167",
    "def f(x):\n    if x >= 1:\n        return {'a': [x ** 2]}  # ok\n\n\n\tpass\n//a/b/\n",
    "https://example.org/a_b-c?d=e&f=%20#g user@example.org camelCaseName snake_case XMLHttp",
    "na\u00efve caf\u00e9 cafe\u0301 \u212b \ufb01 \u0130stanbul stra\u00dfe \u017f'\u017f",
    "日本語のテキスト、中文文本。한국어 текст ελληνικά العربية हिन्दी ไทย",
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1ef\U0001f1f5 \u2764\ufe0f \U0010ffff",
    "\x00\x1b[0m\x7f\x85\xa0\u2028\u200b\ufeff\ufffd",
    "a" * 300 + " " + "ab" * 150 + "=" * 200 + "." * 33,
    *("".join(map(chr, range(first, last))) for first, last in _SCRIPTS),
    *(" ".join(map(chr, range(first, last, 3))) for first, last in _SCRIPTS),
]
