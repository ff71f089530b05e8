"""Shortening the unused fields of a huge JSON record, which would take 30 times their size parsed.

Neither orjson nor Python's parser can pass over a value, so a pattern does that.
"""

import re
from collections.abc import Collection, Iterator

import orjson

_HUGE_BYTES = 4 << 20
_MANY_VALUES = 100_000
_LARGE_BYTES = 1 << 16
_SAMPLE_BYTES = 1 << 12
_DEPTH = 6  # a deeper value is parsed whole. Each level doubles the pattern.
_GAP = rb"[ \t\r\n]*+"
_STRING = rb'"[^"\\\0-\x1f]*+(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})[^"\\\0-\x1f]*+)*+"'
_NUMBER = rb"-?+(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?+(?:[eE][-+]?+[0-9]++)?+"
_SCALAR = b"|".join([_STRING, _NUMBER, b"true|false|null|NaN|-?Infinity"])


def abridged(data: bytes, wanted: Collection[str]) -> bytes:
    """The record with only the beginning of each large list or object that is not `wanted`.

    `wanted` are names in lower case. What is not valid JSON comes back as it is.
    """
    if len(data) < _HUGE_BYTES or data.count(b",") < _MANY_VALUES:
        return data
    members = list(_members(data))
    used = [any(name == it or it.startswith(f"{name}.") for it in wanted) for name, _, _ in members]
    # With none of these names, the text is the only string, which may lie in an object.
    openings = b"[{" if any(used) else b"["
    parts, done = [], 0
    for is_used, (_, start, stop) in zip(used, members, strict=True):
        if not is_used and stop - start > _LARGE_BYTES and data[start] in openings:
            parts += [data[done:start], _beginning(data[start : start + _SAMPLE_BYTES])]
            done = stop
    return b"".join([*parts, data[done:]])


def _members(data: bytes) -> Iterator[tuple[str, int, int]]:
    """The name of each field, and where its value lies, as far as the record is valid."""
    parts = (_GAP, _GAP, _STRING, _GAP, _GAP, _value(_DEPTH))
    member, at = re.compile(b"%s([{,])%s(%s)%s:%s((?>%s))" % parts), 0
    while (match := member.match(data, at)) and match[1] == (b"," if at else b"{"):
        try:
            name = orjson.loads(match[2])
        except orjson.JSONDecodeError:
            return
        at = match.end()
        yield name.strip().lower(), match.start(3), at


def _beginning(value: bytes) -> bytes:
    """Enough of a list to tell what it holds."""
    if value.startswith(b"{"):
        return b"{}"
    match = re.match(rb"\[((?:%s(?>%s)%s,)*+)" % (_GAP, _value(2), _GAP), value)
    items = match[1].removesuffix(b",") if match else b""
    return b"[%s]" % (items or b"{}" * value[1:].lstrip().startswith(b"{"))


def _value(depth: int) -> bytes:
    """A pattern for any JSON value of up to `depth` levels, which never backtracks."""
    value, key = _SCALAR, _STRING + _GAP + b":" + _GAP
    for _ in range(depth):
        item = rb"(?>%s)%s(?:,%s(?![\]}])|(?=[\]}]))" % (value, _GAP, _GAP)
        value = rb"\[%s(?:%s)*+\]|\{%s(?:%s%s)*+\}|%s" % (_GAP, item, _GAP, key, item, _SCALAR)
    return value
