"""Turns the bytes of a web page into its main text, with resiliparse."""

import codecs
import re
from collections import defaultdict
from contextlib import suppress

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import (
    bytes_to_str,
    detect_encoding,
    detect_mime,
    map_encoding_to_html5,
)
from resiliparse.parse.html import HTMLTree

from shardmill.readers.values import Skip

MAX_ELEMENTS = 500_000  # the parser takes about 400 bytes for each
MAX_DEPTH = 512  # extraction reads an element's text once for each level above it

NOT_TEXT = Skip("not HTML or text")
_TOO_COMPLEX = Skip("page too complex")

_XHTML = "application/xhtml+xml"
_TEXT_TYPES = ("text/html", _XHTML, "text/plain")
_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w-]+)""", re.I)
_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# An HTML parser takes XHTML's <script/> as a start tag, and the rest of the page as its content.
_EMPTY_ELEMENT = re.compile(r"<(script|style|title|textarea|iframe|noscript)\b[^<>]*/>")
_FORMATTING_TAG = re.compile(
    r"<(/?)(b|big|code|em|font|i|nobr|s|small|strike|strong|tt|u)(?=[\s/>])([^<>]*)", re.I
)
_TOO_DEEP_SELECTOR = " > ".join("*" * (MAX_DEPTH + 1))


def may_be_text(content_type: str) -> bool:
    """Whether a Content-Type header names HTML or plain text, or names nothing."""
    return _media_type(content_type) in (*_TEXT_TYPES, "")


def page_text(body: bytes, content_type: str) -> str | Skip:
    """Return the main text of an HTML page, or all of a plain text."""
    media_type = _media_type(content_type) or detect_mime(body)
    if media_type not in _TEXT_TYPES:
        return NOT_TEXT
    text = _decode(body, content_type)
    if "\0" in text[:1024]:  # servers label many binary files as text
        return NOT_TEXT
    if media_type == "text/plain":
        return text
    return _main_text(_EMPTY_ELEMENT.sub("", text) if media_type == _XHTML else text)


def _media_type(content_type: str) -> str:
    return re.split("[;,]", content_type)[0].strip().lower()


def _decode(body: bytes, content_type: str) -> str:
    """Decode by the byte order mark, or else the header, the meta tag, or detection.

    Valid UTF-8 overrules a label, since labels are often wrong and other text is hardly ever valid.
    UTF-16 and ISO-2022 can be, so their zero bytes and escapes rule that out.
    """
    if b"\0" not in body and b"\x1b" not in body:
        with suppress(UnicodeDecodeError):
            return body.decode("utf-8-sig")
    encoding = next((name for bom, name in _BOMS.items() if body.startswith(bom)), None)
    if not encoding and (label := _CHARSET.search(content_type)):
        encoding = map_encoding_to_html5(label[1], fallback_utf8=False)
    encoding = encoding or detect_encoding(body, from_html_meta=True) or "utf-8"
    return bytes_to_str(body, encoding, errors="replace", fallback_encodings=())


def _main_text(html: str) -> str | Skip:
    if _has_too_many_elements(html):
        return _TOO_COMPLEX
    tree = HTMLTree.parse(html)
    if tree.document and tree.document.query_selector(_TOO_DEEP_SELECTOR):
        return _TOO_COMPLEX
    # These are DCLM's settings, but for the descriptions of images. Those are mostly the names of
    # icons, and are joined to the words around them with no space.
    text = extract_plain_text(tree, main_content=True, alt_texts=False)
    return text if text.strip() else Skip("no main text")


def _has_too_many_elements(html: str) -> bool:
    """Estimate whether parsing would make more than MAX_ELEMENTS.

    HTML reopens each unclosed tag such as <font> in every later paragraph, up to three of the same.
    So a page of 30 kB can make a million elements.
    """
    tags = html.count("<")
    unclosed: dict[str, list[str]] = defaultdict(list)  # the attributes of each, by the tag's name
    for match in _FORMATTING_TAG.finditer(html):
        is_end, name, attributes = match.groups()
        same_name = unclosed[name.lower()]
        if is_end:
            del same_name[-1:]
        elif same_name.count(attributes) < 3:
            same_name.append(attributes)
            if tags * sum(map(len, unclosed.values())) > MAX_ELEMENTS:
                return True
    return tags > MAX_ELEMENTS
