"""Shards of one vocabulary to shards of another, without the original text."""

import itertools
import numbers
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from shardmill.errors import (
    ShardmillError,
    as_choice,
    as_count,
    as_path,
    check_types,
    names_keywords,
)
from shardmill.io.console import say
from shardmill.jobs.job import Encoded, Problem
from shardmill.ops.from_shards import (
    DTYPES,
    check_shard_at,
    encoded_span,
    job_from_shards,
    writer_for,
)
from shardmill.ops.running import Runner, open_result, summarize
from shardmill.ops.translate import BadTokens, Translator
from shardmill.shards.dataset import Dataset
from shardmill.shards.discover import find_shards
from shardmill.shards.documents import BATCH_TOKENS, Delimiters, DocumentReader, DocumentSpan
from shardmill.shards.identity import Hints, TokenSample, identify
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.writer import Vocabulary, Writer
from shardmill.tokenizer import Tokenizer, TokenizerLike, load_tokenizer

_WINDOWS, _WINDOW_TOKENS = 4, 2048
_EDGE_TOKENS = 2  # beside a cut, tokens may rightly differ
_FEWEST_PAIRS = 100
_LEAST_AGREEMENT = 0.95
_SEARCH_TOKENS = 2048
_CONTEXT_TOKENS = 64


@names_keywords(
    {
        "--from": "src_tokenizer",
        "--src-delimiter none": 'src_delimiter="none"',
    }
)
def retokenize(
    src: str | os.PathLike[str] | Dataset,
    dst: str | os.PathLike[str],
    tokenizer: TokenizerLike,
    *,
    src_tokenizer: TokenizerLike | None = None,
    src_dtype: Literal["uint16", "uint32", None] = None,
    src_delimiter: str | int | None = None,
    src_delimiter_side: Literal["before", "after", "both", None] = None,
    src_whole: bool = False,
    no_source_check: bool = False,
    to: Literal["llmc", "raw"] = "llmc",
    delimiter: str | int | None = None,
    shard_size: int | str | None = None,
    special_tokens: Literal["fail", "drop", "text"] = "fail",
    invalid_utf8: Literal["fail", "keep"] = "fail",
    workers: int | str | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    engine: Literal["auto", "reference"] = "auto",
) -> Dataset:
    """Turn token shards into those of another vocabulary, and return the new train split.

    The same call resumes an unfinished job, and does nothing for a finished one.

    Args:
        src: A shard or a folder of shards. A `Dataset` stands for all the splits at its path.
        dst: A file for a file, and a folder for a folder.
        tokenizer: The new vocabulary: whatever `load_tokenizer` takes.
        src_tokenizer: The vocabulary of a source that does not say. The command calls it `--from`.
        src_dtype: The width of a source that has no header.
        src_delimiter: The name or id of the source's delimiter, or `"none"`.
        src_delimiter_side: On which side of each document it stands.
        src_whole: The source begins and ends with whole documents, even with no delimiter there.
        no_source_check: Go on though its tokens are not those that its tokenizer would give.
        to: `"raw"` writes no header, and the delimiter after each document.
        delimiter: The name or id of the new delimiter.
        shard_size: Tokens in a shard, such as `"100M"`. By default as in the source.
        special_tokens: What to do with those that the new vocabulary lacks.
        invalid_utf8: `"keep"` writes bytes that are no whole character as byte tokens.
        workers, ray, overwrite, engine: As for `prepare`.

    >>> import shardmill
    >>> data = shardmill.retokenize("shards/web", "shards/web-gpt2", "gpt2")
    >>> data.vocab_size, data.text(0) == shardmill.open("shards/web").text(0)
    (50257, True)
    """
    src_path = as_path("src", src._all.location if isinstance(src, Dataset) else src)
    dst_path = as_path("dst", dst)
    as_choice("src_dtype", src_dtype, DTYPES)
    as_choice("src_delimiter_side", src_delimiter_side, (None, "before", "after", "both"))
    as_choice("to", to, ("llmc", "raw"))
    as_choice("special_tokens", special_tokens, ("fail", "drop", "text"))
    as_choice("invalid_utf8", invalid_utf8, ("fail", "keep"))
    check_types((bool,), "True or False", src_whole=src_whole, no_source_check=no_source_check)
    token = (str, numbers.Integral)
    check_types(token, "a token's name or id", delimiter=delimiter, src_delimiter=src_delimiter)
    shard_size = None if shard_size is None else as_count("shard_size", shard_size)
    runner = Runner(workers, ray, overwrite, engine)
    hints = Hints(src_tokenizer, src_delimiter, src_delimiter_side, "--from")

    shards = find_shards(src_path, src_dtype, descend=False)
    if shards.mask is not None:
        raise ShardmillError(
            f"{shards.path} has a loss mask, and a chat template that belongs to its vocabulary. "
            "Run `shardmill prep --chat` on the conversations with the new tokenizer"
        )
    target = load_tokenizer(tokenizer, delimiter=delimiter, engine=engine)
    writer = writer_for(shards, dst_path, Vocabulary.of(target), to)
    source, delimiters = _identify_source(shards, hints, check=not no_source_check)
    reader = DocumentReader(shards, delimiters, src_whole)
    if reader.is_undivided:
        writer = replace(writer, vocabulary=replace(writer.vocabulary, delimiter=None))
    for role, tokenizer in (("source", source), ("target", target)):
        if example := tokenizer.traits.round_trip_error:
            say(f"warning: the {role} {tokenizer.name} does not keep text whole: {example}")

    settings = {
        "tokenizer": target.setting,
        "delimiter": target.delimiter,
        "from": source.setting,
        "src_dtype": shards.dtype.name,
        "src_delimiter": reader.delimiters.delimiter,
        "src_delimiter_side": reader.delimiters.side,
        "src_whole": bool(src_whole),
        "special_tokens": special_tokens,
        "invalid_utf8": invalid_utf8,
    }
    translator = Translator(source, target, special_tokens, invalid_utf8)
    encoder = _Retokenizer(reader, translator, writer)
    job = job_from_shards("retokenize", shards, writer, target, encoder, settings, shard_size)
    summarize(job, runner.run(job))
    return open_result(job)


def _identify_source(shards: ShardSet, hints: Hints, check: bool) -> tuple[Tokenizer, Delimiters]:
    """The source's vocabulary and delimiters. Where they are in doubt, stop and name the flag."""
    identity = identify(shards, hints)
    if identity.basis in ("guess", "unknown"):
        raise ShardmillError(identity.doubt)
    source, delimiters = identity.tokenizer, identity.delimiters
    if identity.basis not in ("manifest", "stamp"):
        if check:
            _check_agreement(shards, source)
        if identity.lacks_delimiter:
            raise ShardmillError(
                f"{shards.path} does not hold {source.name}'s delimiter {source.delimiter}. Name "
                "its own with --src-delimiter, say --src-delimiter none, or correct --from"
                + TokenSample(shards).advice("--from")
            )
        where = {"both": "on both sides of", "none": ""}.get(delimiters.side, delimiters.side)
        ids = " and ".join(str(t) for t in (delimiters.bos_id, delimiters.eos_id) if t is not None)
        layout = f"{ids} {where} each document" if where else "no delimiter"
        say(f"reading {shards.path} as {shards.format} {shards.dtype}, {source.name}, {layout}")
    return source, delimiters


def _check_agreement(shards: ShardSet, source: Tokenizer) -> None:
    """Under a wrong vocabulary, ids decode to text that it would have cut in other places."""
    pairs, kept = _pairs_kept(shards, load_tokenizer(source, engine="reference"))
    if pairs >= _FEWEST_PAIRS and kept < _LEAST_AGREEMENT * pairs:
        advice = TokenSample(shards).advice("--from")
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


@dataclass(frozen=True)
class _Retokenizer:
    """The job's encoder: a range of a shard in, the target's tokens out."""

    reader: DocumentReader
    translator: Translator
    writer: Writer

    def start(self) -> str | None:
        return self.translator.target.start_engine().note

    def read(self, work: tuple[int, int]) -> Iterator[DocumentSpan]:
        shards, (start, stop) = self.reader.shards, work
        if shards.locate(start)[1] == 0:
            check_shard_at(shards, start)
        if not self.reader.is_undivided:
            yield from self.reader.spans(start, stop)
            return
        vocabularies = (self.translator.source, self.translator.target)
        wanted = (*range(start, stop, BATCH_TOKENS), stop)
        for first, last in itertools.pairwise(_safe_cut(shards, *vocabularies, p) for p in wanted):
            if first < last:
                yield self.reader.stretch(first, last)

    def encode(self, span: DocumentSpan) -> Encoded:
        shards = self.reader.shards
        try:
            self.translator.check_ids(span)
            span = self._with_true_ends(span)
            translation = self.translator.translate(span)
        except BadTokens as bad:
            for offset in (bad.offset, len(span.tokens) - 1):
                check_shard_at(shards, span.position + offset)  # damage is the likelier cause
            where = shards.describe(span.position + bad.offset)
            raise ShardmillError(f"{where}: {bad.problem}") from None

        encoded = encoded_span(
            shards, span, translation.bodies, self.writer, translation.text_bytes
        )
        encoded.tally += translation.tally
        for offset, problem in translation.problems:
            shard, token = shards.locate(span.position + offset)
            encoded.problems.append(
                Problem(shards.shards.index(shard), "token", token + 1, problem)
            )
        return encoded

    def _with_true_ends(self, span: DocumentSpan) -> DocumentSpan:
        """Half a character at an end of the stream shows a fragment, where no delimiter can."""
        is_first, is_last = span.position == 0, span.edges[-1] == self.reader.length
        if not (is_first or is_last):
            return span
        clean_start, clean_end = self.translator.ends_at_characters(span)
        delimiters = self.reader.delimiters
        opens = span.opens and (clean_start or not is_first or delimiters.bos_id is not None)
        closes = span.closes and (clean_end or not is_last or delimiters.eos_id is not None)
        if self.reader.is_undivided and is_first:
            opens = clean_start  # it is where a text begins, though it gets no delimiter
        return replace(span, opens=opens, closes=closes)


def _safe_cut(shards: ShardSet, source: Tokenizer, target: Tokenizer, position: int) -> int:
    """Where to cut a stream with no documents, so that its parts encode as the whole would.

    It is the first such cut from `position` on. Neighbouring tasks each work it out, and agree.
    """
    length = shards.edges[-1]
    if position in (0, length):
        return position
    first = max(position - _CONTEXT_TOKENS, 0)
    ids = shards.tokens.read(first, min(position + _SEARCH_TOKENS + _CONTEXT_TOKENS, length))
    # An id outside the vocabulary is reported by whichever task comes to decode it.
    spelled = [source.token_bytes(t) if 0 <= t < source.vocab_size else b"" for t in ids.tolist()]
    between_characters = [
        cut
        for cut in range(position, min(position + _SEARCH_TOKENS, length))
        if not b"\x80" <= spelled[cut - first][:1] <= b"\xbf"
    ]

    def changes_nothing(cut: int) -> bool:
        at = cut - first
        sides = spelled[max(at - _CONTEXT_TOKENS, 0) : at], spelled[at : at + _CONTEXT_TOKENS]
        left, right = (b"".join(side).decode(errors="ignore") for side in sides)
        batch = target.encode_batch([left, right, left + right], continued=(0, 1, 2))
        return np.array_equal(batch.tokens[: batch.offsets[2]], batch[2])

    end_of_val = shards.only("val").edges[-1]
    for cut in between_characters:
        if cut == end_of_val or (spelled[cut - first][:1].isspace() and changes_nothing(cut)):
            return cut
    if position + _SEARCH_TOKENS > length:
        return length
    # Text with no white space: a cut between characters keeps it whole, if not its tokens.
    return next(filter(changes_nothing, between_characters), [*between_characters, position][0])
