"""Finds which tokens separate the documents, in shards that do not say, and on which side.

An index beside the shards usually lists documents. Some list *packed rows* instead: pieces of one
length that each hold several documents. Then only the delimiters show where documents begin.
"""

import itertools
import re
from collections import Counter
from dataclasses import replace

import numpy as np

from shardmill.console import say_once
from shardmill.errors import ShardmillError
from shardmill.shards.detect.sample import TokenSample
from shardmill.shards.documents import Delimiters
from shardmill.shards.formats import FORMATS
from shardmill.shards.identity import Hints, Identity
from shardmill.shards.shard_set import ShardSet

_SAMPLE_DOCUMENTS = 64


def with_delimiters(
    identity: Identity,
    sample: TokenSample,
    hints: Hints,
    *,
    candidates: list[int] | None,  # the likeliest first. None: the vocabulary is unknown, so any id
    bos_id: int | None,  # an id that is known to be a BOS
    implied: int | None,  # the id that an llm.c header implies
) -> Identity:
    """Return `identity` with the delimiters that the sample shows, and any doubt about them."""
    shards = sample.shards
    if hints.delimiter == "none":
        return identity
    found = _detect(sample, candidates, bos_id, hints.names_delimiter)
    given = candidates[0] if candidates and hints.names_delimiter else None
    if found is None and implied is not None and given in (None, implied):
        found = Delimiters(bos_id=implied)  # the shards hold one long document

    doubt = ""
    if found is None:
        if given is not None:
            doubt = (
                f"{shards.path} does not seem to hold {given}: correct "
                f"{hints.named('delimiter')}, or give {hints.named('delimiter', 'none')}"
            )
        found = Delimiters.on_side(hints.side or FORMATS[shards.format].delimiter_side, given)
        return replace(identity, delimiters=found, lacks_delimiter=True, doubt=doubt)

    if shards.has_index and found.override_index:
        say_once(
            f"the index of {shards.path} lists packed rows, so its documents are found by their "
            f"delimiter, {found.delimiter}"
        )
    elif shards.has_index and candidates and not shards.has_mask:
        inner = candidates[0] if found.delimiter is None else found.delimiter
        inner_share, _ = _packing_signs(sample, inner)
        if inner_share > 0.5:
            doubt = (
                f"most documents in the index of {shards.path} have {inner} inside them. If they "
                f"are packed rows, split them there with {hints.named('delimiter', inner)}. To "
                f"keep them whole, say {hints.named('delimiter', 'none')}"
            )
    if hints.side not in (None, found.side):
        found = _on_given_side(shards, found, hints)
    return replace(identity, delimiters=found, doubt=doubt)


def _detect(
    sample: TokenSample, candidates: list[int] | None, bos_id: int | None, is_given: bool
) -> Delimiters | None:
    """Return the delimiters among the candidates, or None if the sample holds none of them.

    Shards with an index need no delimiter, unless the user named one, which `is_given` says.
    """
    shards = sample.shards
    by_index = _by_index(shards, candidates) if shards.has_index else None
    present = sample.present(candidates or [])
    if not present:
        return None if is_given else by_index
    if by_index is None:
        return _by_position(sample, present, bos_id)

    is_aligned = by_index.side != "none"  # the index's entries begin or end with a delimiter
    delimiter = by_index.delimiter if is_aligned else present[0]
    inner_share, is_uniform = _packing_signs(sample, delimiter)
    looks_packed = is_uniform and not shards.has_mask
    is_said_to_be_packed = is_given and (not is_aligned or inner_share > 0.5)
    is_packed = inner_share > 0 and (looks_packed or is_said_to_be_packed)
    found = by_index
    if not is_aligned and (is_packed or is_given):
        found = _by_position(sample, present, bos_id)
    return replace(found, override_index=is_packed)


def _packing_signs(sample: TokenSample, delimiter: int | None) -> tuple[float, bool]:
    """Return two signs that an index lists packed rows.

    They are the share of its entries in which more text follows a delimiter, and whether nearly all
    entries have one length. A file's last row may be shorter.
    """
    first_shard_tokens = next(edge for edge in sample.shards.edges if edge)
    head = sample.head[:first_shard_tokens]
    starts = np.union1d(sample.shards.indexed_starts(0, len(head)), [0])
    is_delimiter = head == delimiter
    # Count only delimiters that text follows, so that a run of padding does not count.
    followed = np.flatnonzero(is_delimiter[:-1] & ~is_delimiter[1:])
    inner = followed[~np.isin(followed, starts) & ~np.isin(followed + 1, starts)]
    entries_with_inner = np.unique(starts.searchsorted(inner, "right"))
    of_commonest_length = np.unique(np.diff(starts), return_counts=True)[1].max(initial=0)
    is_uniform = of_commonest_length >= max(2, 0.8 * (len(starts) - 1))
    return len(entries_with_inner) / len(starts), bool(is_uniform)


def _by_index(shards: ShardSet, candidates: list[int] | None) -> Delimiters:
    """Return the candidates that most of the index's first documents begin with, and end with."""
    shard = next(shard for shard in shards.shards if shard.tokens)
    assert shard.index is not None
    count = min(shard.index.documents, _SAMPLE_DOCUMENTS + 1)
    edges = shard.index.read(0, count)
    if count == shard.index.documents:
        edges = np.append(edges, shard.tokens)
    edges = np.unique(edges.clip(0, shard.tokens))
    # A document of one token cannot show on which side that token stands.
    is_long = np.diff(edges) > 1

    def common_token(positions: np.ndarray) -> int | None:
        tokens = shards.tokens.gather(positions, np.ones_like(positions)).tolist()
        if not tokens:
            return None
        ((token, times),) = Counter(tokens).most_common(1)
        if candidates is None:
            # With no vocabulary, it takes many documents to tell a delimiter from a full stop.
            return token if times == len(tokens) >= 16 else None
        return token if token in candidates and times > len(tokens) / 2 else None

    return Delimiters(
        bos_id=common_token(edges[:-1][is_long]), eos_id=common_token(edges[1:][is_long] - 1)
    )


def _by_position(sample: TokenSample, present: list[int], bos_id: int | None) -> Delimiters:
    """Tell the sides from where the `present` ids stand: beside each other, first, or last."""
    head, delimiter = sample.head, present[0]
    for closing, opening in itertools.permutations(present, 2):
        followers = head[1:][head[:-1] == closing]
        is_pair = np.mean(followers == opening) > 0.5 if len(followers) else head[0] == opening
        if is_pair:
            return Delimiters(bos_id=opening, eos_id=closing)

    format = FORMATS[sample.shards.format]
    has_bos = bos_id is not None and bos_id in head
    side = "before" if has_bos else format.delimiter_side
    # llm.c's layout always has the delimiter first, even if a shard happens to end with one.
    has_llmc_name = re.search(r"_(train|val)_\d{6}\.", sample.shards.shards[0].name)
    if format.name == "llmc" or (format.name == "npy" and has_llmc_name):
        return Delimiters.on_side(side, delimiter)

    is_first = head[0] == delimiter
    is_last = int(sample.tail[-1]) == delimiter
    inner = np.flatnonzero(head[1:-1] == delimiter) + 1
    is_doubled = (head[inner - 1] == delimiter) ^ (head[inner + 1] == delimiter)
    if np.all(is_doubled) and (len(inner) > 8 or (is_first and is_last)):
        return Delimiters(bos_id=delimiter, eos_id=delimiter)
    if is_first != is_last:
        side = "before" if is_first else "after"
    return Delimiters.on_side(side, delimiter)


def _on_given_side(shards: ShardSet, found: Delimiters, hints: Hints) -> Delimiters:
    """Move the delimiter to the side that the user gave, unless an index contradicts that."""
    if shards.has_index and not found.override_index and found.side != "both":
        raise ShardmillError(
            f"by the index of {shards.path}, its documents have {found.describe()}: drop "
            f"{hints.named('delimiter_side')}"
        )
    delimiter = found.eos_id if (found.side, hints.side) == ("both", "after") else found.delimiter
    moved = Delimiters.on_side(str(hints.side), delimiter)
    return replace(moved, override_index=found.override_index)
