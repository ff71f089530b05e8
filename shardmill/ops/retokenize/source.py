"""Settles what the source is. Where that is in doubt, it stops and names the flag."""

import itertools
from argparse import Namespace
from collections import Counter

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.io.console import say
from shardmill.shards.documents import DocumentReader
from shardmill.shards.identity import Hints, identify
from shardmill.shards.sample import Sample
from shardmill.shards.shard_set import ShardSet
from shardmill.tokenizer import Tokenizer

_WINDOWS, _WINDOW_TOKENS = 4, 2048
_EDGE_TOKENS = 2  # beside a cut, tokens may rightly differ
_FEWEST_PAIRS = 100
_LEAST_AGREEMENT = 0.95


def settle_source(shards: ShardSet, flags: Namespace) -> tuple[Tokenizer, DocumentReader]:
    hints = Hints(flags.source, flags.src_delimiter, flags.src_delimiter_side, "--from")
    identity = identify(shards, hints)
    if identity.basis in ("guess", "unknown"):
        raise ShardmillError(identity.doubt)
    source, delimiters = identity.tokenizer, identity.delimiters
    if identity.basis not in ("manifest", "stamp"):
        if not flags.no_source_check:
            _check_agreement(shards, source)
        if identity.lacks_delimiter:
            raise ShardmillError(
                f"{shards.path} does not hold {source.name}'s delimiter {source.delimiter}. Name "
                "its own with --src-delimiter, say --src-delimiter none, or correct --from"
                + Sample(shards).advice("--from")
            )
        where = {"both": "on both sides of", "none": ""}.get(delimiters.side, delimiters.side)
        ids = " and ".join(str(t) for t in (delimiters.bos_id, delimiters.eos_id) if t is not None)
        layout = f"{ids} {where} each document" if where else "no delimiter"
        say(f"reading {shards.path} as {shards.format} {shards.dtype}, {source.name}, {layout}")
    return source, DocumentReader(shards, delimiters, flags.src_whole)


def _check_agreement(shards: ShardSet, source: Tokenizer) -> None:
    """Under a wrong vocabulary, ids decode to text that it would have cut in other places."""
    pairs, kept = _pairs_kept(shards, source.on_engine("reference"))
    if pairs >= _FEWEST_PAIRS and kept < _LEAST_AGREEMENT * pairs:
        advice = Sample(shards).advice("--from")
        raise ShardmillError(
            f"{shards.path} does not look like {source.name}'s tokens: only {kept / pairs:.0%} of "
            "a sample comes back when decoded and encoded. If that is as it should be, add "
            "--no-source-check. Otherwise correct --from" + advice * (source.name not in advice)
        )


def _pairs_kept(shards: ShardSet, source: Tokenizer) -> tuple[int, int]:
    """How many pairs of neighbouring tokens were looked at, and how many of them came back."""
    length, pairs, kept = shards.edges[-1], 0, 0
    for start in range(0, length, max(length // _WINDOWS, _WINDOW_TOKENS)):
        window = shards.tokens.read(start, min(start + _WINDOW_TOKENS, length)).astype(np.int64)
        is_text = (window >= 0) & (window < source.vocab_size)
        is_text &= ~np.isin(window, list(source.special_tokens.values()))
        edges = np.flatnonzero(np.diff(is_text, prepend=False, append=False))
        for run in np.split(window, edges)[1::2]:
            if inner := run[_EDGE_TOKENS:-_EDGE_TOKENS].tolist():
                before = Counter(itertools.pairwise(inner))
                after = Counter(itertools.pairwise(source.encode(source.decode(run)).tolist()))
                pairs, kept = pairs + before.total(), kept + (before & after).total()
    return pairs, kept
