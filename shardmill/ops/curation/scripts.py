"""The scripts that are written without spaces between words."""

import re

_UNSPACED = [
    (0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF),  # Thai, Lao, Myanmar, Khmer
    (0x1950, 0x19DF), (0x1A20, 0x1AAF), (0x1B00, 0x1B7F), (0xA980, 0xA9DF),  # Tai, Bali, Java
    (0x3005, 0x3007), (0x3040, 0x312F), (0x31F0, 0x31FF), (0xA000, 0xA48F),  # kana, Bopomofo, Yi
    (0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF),  # Han
]  # fmt: skip
_CHARACTER = re.compile("[{}]".format("".join(f"{chr(a)}-{chr(b)}" for a, b in _UNSPACED)))


def has_unspaced_script(text: str) -> bool:
    return not text.isascii() and bool(_CHARACTER.search(text))
