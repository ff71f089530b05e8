"""How many tokens a source of text has, without tokenizing all of it."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace

from shardmill.readers import (
    DocumentBatch,
    InputFile,
    ReadOptions,
    are_validation,
    list_inputs,
    plan_ranges,
    read_documents,
)
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.chat import ChatEncoder

# Both count the bytes as they are stored.
_SAMPLE_BYTES = 4 << 20
_BYTES_OF_A_FILE = 2 << 20


def estimate_tokens(
    source: str, tokenizer: Tokenizer, options: ReadOptions, val_fraction: float
) -> int:
    """Count the train tokens of a small source. Scale those of a sample up for a large one."""
    listing = list_inputs([source], options)
    files, has_val_files = listing.for_training, bool(listing.held_out("val"))
    chat = ChatEncoder(tokenizer) if options.chat else None
    tokens = bytes_read = 0
    for file, batch in _sample(files, replace(options, on_error="skip")):
        texts = (batch if file in listing.asked_for else batch.without_splits("val", "test")).texts
        if not has_val_files:
            is_val = are_validation(map(str.encode, texts), val_fraction)
            texts = list(itertools.compress(texts, (~is_val).tolist()))
        encoded = chat.encode(texts)[0] if chat else tokenizer.encode_documents(texts)
        tokens, bytes_read = tokens + len(encoded.tokens), bytes_read + batch.input_bytes
    scale = max(sum(file.size for file in files) / max(bytes_read, 1), 1)
    return max(round(tokens * scale), 1)


def _sample(
    files: list[InputFile], options: ReadOptions
) -> Iterator[tuple[InputFile, DocumentBatch]]:
    """Yield the first batches of files in a shuffled order, until the sample is large enough."""
    left = _SAMPLE_BYTES
    for number, file in enumerate(random.Random(0).sample(files, len(files))):
        wanted = max(left // (len(files) - number), _BYTES_OF_A_FILE)
        part, done = next(plan_ranges([file], options, wanted)), 0
        for batch in read_documents(part, options):
            # A compressed file is one range, whose bytes are counted when a chunk is begun.
            if done >= wanted and batch.input_bytes:
                break
            done += batch.input_bytes
            yield file, batch
        if (left := left - done) <= 0:
            return
