"""Sorts characters into kinds. A character may be of several, so each kind is a bit."""

import re
import string
import unicodedata

import numpy as np

(
    KNOWN,  # the table has been filled in for it
    SPACE,
    LINE_BREAK,
    LETTER,
    DECIMAL,  # a digit of any script
    DIGIT,  # 0 to 9
    # These decide where a word ends.
    LOWER,  # a script with no case is both LOWER and UPPER
    UPPER,
    QUOTE,
    ICON,  # a word by itself wherever it stands, like an emoji
    PREFIX,  # a word by itself at the start of another
    SUFFIX,  # the same, at the end
    BEFORE_STOP,  # a full stop after it is no part of an abbreviation
    HYPHEN,
    OPERATOR,  # it parts two numbers
    SEPARATOR,  # it parts a word or a number from a word
    IN_HOST,  # a host's name may begin and end with it
    # These are for the measures.
    CONTENT,  # Gopher's rules count a word only if it has such a character
    PUNCTUATION,
    TERMINAL,  # it ends a sentence
    COUNTED,  # some rule counts it
) = (1 << bit for bit in range(21))

_QUOTES = "\"'`´,‘’‚“”„«»「」『』（）〔〕【】《》〈〉⟦⟧\u2329\u232a"
_MARKS = "!#&()*,:;<>?[]_{}¡·¿…、。！，：；？～،؛؟٪۔।"
CURRENCIES = "$£¥฿﷼" + "".join(map(chr, range(0x20A0, 0x20C0)))
_NOT_CONTENT = string.punctuation + "´«»–—’“”„…∶━►、〈〉《》「」【】％（），１：；～"
_MEMBERS = {
    LINE_BREAK: "\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029",  # as in `str.splitlines`
    DIGIT: string.digits,
    LOWER | UPPER: "、。",  # spaCy has them among the Chinese characters
    QUOTE: _QUOTES,
    PREFIX: _QUOTES + _MARKS + CURRENCIES + "–—%=§",
    SUFFIX: _QUOTES + _MARKS + "–—",
    BEFORE_STOP: _QUOTES + _MARKS + string.digits + "%+-|²",
    HYPHEN: "-–—~",
    OPERATOR: "*+-^",
    SEPARATOR: "/:<=>",
    COUNTED: "\n#.…",
    IN_HOST: string.ascii_letters + string.digits,
}
_BY_CATEGORY = {
    "Ll": LOWER | BEFORE_STOP,
    "Lu": UPPER,
    "Lo": LOWER | UPPER | BEFORE_STOP,
    "Mc": LOWER | UPPER | BEFORE_STOP,
    "So": ICON | PREFIX | SUFFIX,
}
_TERMINAL_NAME = re.compile(
    r"(?!INVERTED|PRESENTATION).*(FULL STOP|(QUESTION|EXCLAMATION) MARK|DANDA|INTERROBANG)"
    r"|MYANMAR SIGN.* SECTION|KHMER SIGN (KHAN|BARIYOOSAN)"
)

# A character is filled in when it is first met, since all of Unicode would take seconds.
KINDS = np.zeros(0x110000, np.uint32)


def learn(chars: np.ndarray) -> None:
    """Add to KINDS those of these characters that it lacks."""
    beyond_ascii = chars[chars > 127]
    for point in np.unique(beyond_ascii[KINDS[beyond_ascii] == 0]).tolist():
        KINDS[point] = _kind(chr(point))


def _kind(character: str) -> int:
    category = unicodedata.category(character)
    is_punctuation = category[0] == "P"
    is_terminal = is_punctuation and _TERMINAL_NAME.match(unicodedata.name(character))
    holds = {
        SPACE: character.isspace(),
        LETTER: character.isalpha(),
        DECIMAL: character.isdecimal(),
        IN_HOST: "\xa1" <= character <= "\uffff",
        CONTENT: not (character in _NOT_CONTENT or category == "Cc" or is_terminal),
        PUNCTUATION: is_punctuation,
        TERMINAL: is_terminal,
    }
    kinds = {kind for kind, is_so in holds.items() if is_so}
    kinds |= {kind for kind, members in _MEMBERS.items() if character in members}
    return KNOWN | sum(kinds) | _BY_CATEGORY.get(category, 0)


KINDS[:128] = [_kind(chr(point)) for point in range(128)]
