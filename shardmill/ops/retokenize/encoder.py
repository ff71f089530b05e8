"""retokenize's side of a worker: a range of a shard in, tokens out."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardmill.errors import ShardmillError
from shardmill.jobs.job import Encoded, Problem
from shardmill.ops.from_shards import check_shard_at, encoded_span
from shardmill.ops.retokenize.cuts import safe_cut
from shardmill.ops.retokenize.translate import BadTokens, Translator
from shardmill.shards.documents import BATCH_TOKENS, DocumentReader, DocumentSpan
from shardmill.shards.writer import Writer


@dataclass(frozen=True)
class Retokenizer:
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
        for first, last in itertools.pairwise(safe_cut(shards, *vocabularies, p) for p in wanted):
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
            place = shards.describe(span.position + bad.offset)
            raise ShardmillError(f"{place}: {bad.fault}") from None

        encoded = encoded_span(
            shards, span, translation.bodies, self.writer, translation.text_bytes
        )
        encoded.tally += translation.tally
        for offset, fault in translation.problems:
            shard, token = shards.locate(span.position + offset)
            encoded.problems.append(Problem(shards.shards.index(shard), "token", token + 1, fault))
        return encoded

    def _with_true_ends(self, span: DocumentSpan) -> DocumentSpan:
        """Half a character at an end of the stream shows a fragment, where no delimiter can."""
        is_first, is_last = span.position == 0, span.edges[-1] == self.reader.length
        if not (is_first or is_last):
            return span
        begins_whole, ends_whole = self.translator.ends_whole(span)
        delimiters = self.reader.delimiters
        opens = span.opens and (begins_whole or not is_first or delimiters.bos_id is not None)
        closes = span.closes and (ends_whole or not is_last or delimiters.eos_id is not None)
        if self.reader.is_undivided and is_first:
            opens = begins_whole  # it is where a text begins, though it gets no delimiter
        return replace(span, opens=opens, closes=closes)
