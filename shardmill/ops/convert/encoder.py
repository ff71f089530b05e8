"""convert's encoder, which keeps each document's ids and moves its delimiter."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.jobs.tasks import EncodedBatch
from shardmill.ops.from_shards import check_ids
from shardmill.shards.documents import DocumentReader, DocumentSpan
from shardmill.shards.writer import Writer
from shardmill.tokenizer import TokenBatch


@dataclass(frozen=True)
class ShardEncoder:
    """The `Encoder` of a job whose tasks are ranges of shards. A batch is a span of documents.

    A document's *body* is its tokens without delimiters. A *fragment* is a document whose start or
    end the source lacks, and it gets no delimiter on that side.
    """

    reader: DocumentReader
    writer: Writer

    def start(self) -> str | None:
        return None

    def read(self, work: tuple[int, int]) -> Iterator[DocumentSpan]:
        start, stop = work
        if self.reader.is_undivided:
            yield self.reader.read_range(start, stop)
        else:
            yield from self.reader.spans(start, stop)

    def encode(self, span: DocumentSpan) -> EncodedBatch:
        vocabulary = self.writer.vocabulary
        check_ids(self.reader.shards, span.position, span.tokens, vocabulary)
        bounds = zip(span.starts.tolist(), span.stops.tolist(), strict=True)
        bodies = TokenBatch.join([span.tokens[a:b] for a, b in bounds], vocabulary.dtype)
        return self._with_delimiters(span, bodies, text_bytes=np.zeros(len(bodies), np.int64))

    def _with_delimiters(
        self, span: DocumentSpan, bodies: TokenBatch, text_bytes: np.ndarray
    ) -> EncodedBatch:
        """Add the output's delimiter to each new body, on the side where its format wants it."""
        shards, vocabulary = self.reader.shards, self.writer.vocabulary
        begins, tally = span.begins, Counter(source_tokens=len(span.tokens))
        if vocabulary.delimiter is None:
            tokens, offsets = bodies.tokens.astype(vocabulary.dtype), bodies.offsets
            kept = slice(None)
            begins &= span.has_end  # no document begins in an undivided stream
        else:
            is_after = self.writer.delimiter_side == "after"
            batch = bodies.delimited(vocabulary.delimiter, vocabulary.dtype, after=is_after)
            # Take the delimiter off again where it would mark a start or an end that is not there.
            cut_first = 1 if not is_after and not span.has_start else 0
            cut_last = 1 if is_after and not span.has_end else 0
            kept = slice(cut_first, len(batch.tokens) - cut_last)
            tokens = batch.tokens[kept]
            offsets = (batch.offsets - cut_first).clip(0, len(tokens))
            missing_ends = [span.has_start, span.has_end].count(False)
            tally["fragments"] = min(missing_ends, len(begins))  # one document may lack both
        mask = self._mask(span)[kept] if self.writer.has_mask else None
        shard, _ = shards.locate(span.position)
        begins &= np.diff(offsets) > 0
        columns = None
        if self.writer.columns:
            first, recorded = shards.documents_before(span.position), begins[span.begins]
            columns = shards.column_reader.read(first, first + len(recorded)).filter(recorded)
        return EncodedBatch(
            TokenBatch(tokens, offsets, mask),
            is_val=np.full(len(begins), shard.split == "val"),
            origins=shards.origins_at(span.edges),
            text_bytes=text_bytes,
            begins=begins,
            input_size=span.tokens.nbytes,
            tally=tally,
            columns=columns,
        )

    def _mask(self, span: DocumentSpan) -> np.ndarray:
        """Return the loss mask of a span's documents, with a flag for each new delimiter.

        A delimiter that changes sides still lies between the same two documents, and so it keeps
        the flag that it had there.
        """
        start, stop, length = span.position, int(span.edges[-1]), self.reader.length
        # The span's flags, and one more on each side. Past an end of the stream, that one is 0.
        flags = self.reader.shards.read_mask(max(start - 1, 0), min(stop + 1, length)) != 0
        flags = np.pad(flags, (int(start == 0), int(stop == length))).astype(np.uint8)
        bodies = TokenBatch.of_ranges(flags, span.starts + 1, span.stops + 1)
        if self.writer.delimiter_side == "none":
            return bodies.tokens
        # At each edge between documents, the old delimiter is the token just after or just before.
        shift = 1 if self.reader.delimiters.side == "before" else 0
        at_edges = flags[span.edges - start + shift]
        new_edges = slice(1, None) if self.writer.delimiter_side == "after" else slice(-1)
        return np.insert(bodies.tokens, bodies.offsets[new_edges], at_edges[new_edges])
