"""Shows a `Dataset` in a notebook. It reads only the first tokens, so it is quick at any size."""

import html
import itertools
from collections.abc import Sequence

from shardmill.console import KEPT_IN_HTML, brief, printable
from shardmill.errors import ShardmillError
from shardmill.shards.documents import DocumentReader
from shardmill.shards.identity import Identity
from shardmill.shards.shard_set import ShardSet

_DOCUMENTS = 5
_TOKENS_SEARCHED = 1 << 16  # for the starts of those documents
_TOKENS_SHOWN = 200
_CHARACTERS_SHOWN = 200
_CELL = "text-align: left; vertical-align: top; overflow-wrap: anywhere; unicode-bidi: plaintext"


def as_html(title: str, shards: ShardSet, identity: Identity, span: range) -> str:
    """Return a title, and a table of the first documents in a range of one split's tokens."""
    try:
        header, *rows = _table(shards.with_current_columns(), identity, span)
        body = f"<table>{_row('th', header)}{''.join(_row('td', row) for row in rows)}</table>"
    except (ShardmillError, OSError) as error:  # a notebook would print a traceback
        body = f"<p>{_escaped(str(error))}</p>"
    return f"<div><p><b>{_escaped(title)}</b></p>{body}</div>"


def _table(shards: ShardSet, identity: Identity, span: range) -> list[list[str]]:
    searched = span[:_TOKENS_SEARCHED]
    starts = DocumentReader(shards, identity.delimiters).starts(searched.start, searched.stop)
    edges = [*starts.tolist(), searched.stop][: _DOCUMENTS + 1]
    rows = [["", "text" if identity.source else "tokens", *map(brief, shards.columns)]]
    for number, (start, stop) in enumerate(itertools.pairwise(edges)):
        tokens = shards.tokens.read(start, min(stop, start + _TOKENS_SHOWN))
        tokens = tokens[tokens != identity.delimiters.delimiter]
        text = identity.tokenizer.decode(tokens) if identity.source else tokens.tolist()
        rows.append([str(number), brief(text, _CHARACTERS_SHOWN)])
    if shards.columns:
        first = shards.documents_before(span.start)
        values = shards.column_reader.read(first, first + len(rows) - 1).to_pylist()
        for row, own in zip(rows[1:], values, strict=True):
            row += map(brief, own.values())
    return rows


def _row(tag: str, cells: Sequence[str]) -> str:
    inside = (f'<{tag} style="{_CELL}">{_escaped(cell)}</{tag}>' for cell in cells)
    return f"<tr>{''.join(inside)}</tr>"


def _escaped(text: str) -> str:
    # Jupyter would typeset what stands between two dollar signs in one element.
    return html.escape(printable(text, keep=KEPT_IN_HTML)).replace("$", "<span>$</span>")
