"""Shortens the unused fields of a huge JSON record, which would take 30 times their size if parsed.

Neither orjson nor Python's parser can skip a value, so a regular expression checks and skips it.
msgspec can, but it refuses a record with NaN or a lone surrogate, both of which Python writes.
"""

import re
from collections.abc import Collection, Iterator

import orjson

_HUGE_BYTES = 4 << 20
_MANY_VALUES = 100_000
_LARGE_BYTES = 1 << 16
_SAMPLE_BYTES = 1 << 12
_DEPTH = 6  # a deeper value is parsed whole, since each level doubles the pattern's size
_GAP = rb"[ \t\r\n]*+"
_STRING = rb'"[^"\\\0-\x1f]*+(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})[^"\\\0-\x1f]*+)*+"'
_NUMBER = rb"-?+(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?+(?:[eE][-+]?+[0-9]++)?+"
_SCALAR = b"|".join([_STRING, _NUMBER, b"true|false|null|NaN|-?Infinity"])


def shortened(data: bytes, wanted: Collection[str]) -> bytes:
    """Cut each large list or object that is not `wanted` down to its beginning.

    `wanted` holds field names in lower case. Invalid JSON is left as it is, for the parser to
    report.
    """
    if len(data) < _HUGE_BYTES or data.count(b",") < _MANY_VALUES:
        return data
    members = list(_members(data))
    used = [any(name == it or it.startswith(f"{name}.") for it in wanted) for name, _, _ in members]
    # If no field is wanted by name, the text is the only string. It may be nested, so keep objects.
    openings = b"[{" if any(used) else b"["
    parts, done = [], 0
    for is_used, (_, start, stop) in zip(used, members, strict=True):
        if not is_used and stop - start > _LARGE_BYTES and data[start] in openings:
            parts += [data[done:start], _beginning(data[start : start + _SAMPLE_BYTES])]
            done = stop
    return b"".join([*parts, data[done:]])


def _members(data: bytes) -> Iterator[tuple[str, int, int]]:
    """Yield each field's name, and the start and stop of its value, until the JSON is invalid."""
    parts = (_GAP, _GAP, _STRING, _GAP, _GAP, _value(_DEPTH))
    member = re.compile(b"%s([{,])%s(%s)%s:%s((?>%s))" % parts)  # { or comma, name, value
    at = 0
    while (match := member.match(data, at)) and match[1] == (b"," if at else b"{"):
        try:
            name = orjson.loads(match[2])
        except orjson.JSONDecodeError:
            return
        at = match.end()
        yield name.strip().lower(), match.start(3), at


def _beginning(value: bytes) -> bytes:
    """Return an empty object for an object, and for a list enough items to show what it holds."""
    if value.startswith(b"{"):
        return b"{}"
    match = re.match(rb"\[((?:%s(?>%s)%s,)*+)" % (_GAP, _value(2), _GAP), value)
    items = match[1].removesuffix(b",") if match else b""
    if not items and value[1:].lstrip().startswith(b"{"):
        items = b"{}"  # the first item is an object that is too large to keep
    return b"[%s]" % items


def _value(depth: int) -> bytes:
    """Build a pattern that matches a JSON value of up to `depth` levels, and never backtracks."""
    value, key = _SCALAR, _STRING + _GAP + b":" + _GAP
    for _ in range(depth):
        item = rb"(?>%s)%s(?:,%s(?![\]}])|(?=[\]}]))" % (value, _GAP, _GAP)
        value = rb"\[%s(?:%s)*+\]|\{%s(?:%s%s)*+\}|%s" % (_GAP, item, _GAP, key, item, _SCALAR)
    return value
