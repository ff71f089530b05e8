"""The programs that prep and retokenize are measured beside. Each runs two worker processes.

Usage: python -m benchmarks.tokenizing_peers NAME SOURCE OUT TOKENIZER.json [SOURCE_TOKENIZER.json]
Each prints how many tokens it wrote, without delimiters, so that the work can be compared.
"""

import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

WORKERS = 2
Encode = Callable[[list[str]], np.ndarray]


def fastokens_loop(path: str) -> Encode:
    import fastokens

    encode = fastokens.Tokenizer.from_file(path).encode_batch_flat
    return lambda texts: np.frombuffer(encode(texts, split_special_tokens=True)[0], np.uint32)


def gigatoken_loop(path: str) -> Encode:
    import awkward
    import gigatoken

    encode = gigatoken.Tokenizer(path).encode_batch
    return lambda texts: awkward.flatten(encode(texts, parallel=False)).to_numpy()


def tiktoken_pool(path: str) -> Encode:
    """Build tiktoken's GPT-2 encoding from a tokenizer.json, so that nothing is downloaded."""
    import json

    import tiktoken

    from shardmill.tokenizer.definition import BYTE_ALPHABET, GPT2_PATTERN

    bytes_of = {character: byte for byte, character in BYTE_ALPHABET.items()}
    names = json.loads(Path(path).read_bytes())["model"]["vocab"]
    ranks = {bytes(map(bytes_of.__getitem__, name)): rank for name, rank in names.items()}
    gpt2 = tiktoken.Encoding("gpt2", pat_str=GPT2_PATTERN, mergeable_ranks=ranks, special_tokens={})
    return lambda texts: np.concatenate(
        [gpt2.encode_to_numpy(t, disallowed_special=()) for t in texts]
    )


def tokenizers_pool(path: str) -> Encode:
    encode = _library(path).encode_batch_fast
    return lambda texts: np.concatenate([e.ids for e in encode(texts, add_special_tokens=False)])


ENGINES = {f.__name__: f for f in (fastokens_loop, gigatoken_loop, tiktoken_pool, tokenizers_pool)}


@functools.cache
def _library(path: str) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.encode_special_tokens = True
    return tokenizer


@functools.cache
def _engine(name: str, path: str) -> Encode:
    return ENGINES[name](path)


def _write(out: str, tokens: np.ndarray) -> int:
    with open(f"{out}/{os.getpid()}.bin", "ab") as file:
        tokens.astype(np.uint16 if tokens.max() < 1 << 16 else np.uint32, copy=False).tofile(file)
    return len(tokens)


def _row_group(name: str, out: str, tokenizer: str, task: tuple[Path, int]) -> int:
    """Encode and append a row group, with no delimiters, order, checks, index or sync."""
    table = pq.ParquetFile(task[0]).read_row_group(task[1], ["text"], use_threads=False)
    return _write(out, _engine(name, tokenizer)(table["text"].drop_null().to_pylist()))


def _row_groups(folder: str) -> Iterator[tuple[Path, int]]:
    for file in sorted(Path(folder).glob("*.parquet")):
        yield from ((file, group) for group in range(pq.read_metadata(file).num_row_groups))


def _decode_and_encode(out: str, target: str, source: str, documents: list[np.ndarray]) -> int:
    texts = _library(source).decode_batch([tokens[1:].tolist() for tokens in documents], False)
    return _write(out, _engine("tokenizers_pool", target)(texts))


def _gpt2_documents(folder: str) -> Iterator[list[np.ndarray]]:
    rest = np.zeros(0, np.uint16)
    for file in sorted(
        Path(folder).glob("*.bin"), key=lambda file: ("_val_" not in file.name, file)
    ):
        tokens = np.append(rest, np.fromfile(file, np.uint16, offset=1024))
        *documents, rest = np.split(tokens, np.flatnonzero(tokens == 50256))[1:]
        yield from (documents[start : start + 256] for start in range(0, len(documents), 256))
    yield [rest]


def _datatrove(source: str, out: str, tokenizer: str) -> int:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    steps = [
        ParquetReader(source, glob_pattern="*.parquet", read_metadata=False),
        DocumentTokenizer(
            out, tokenizer, eos_token="<|endoftext|>", batch_size=1000, shuffle_documents=False
        ),
    ]
    LocalPipelineExecutor(steps, tasks=WORKERS, workers=WORKERS, logging_dir=f"{out}/logs").run()
    tokens = sum(file.stat().st_size for file in Path(out).glob("*.ds")) // 2  # uint16
    documents = sum(file.stat().st_size for file in Path(out).glob("*.ds.index")) // 8  # uint64
    return tokens - documents


def main(name: str, source: str, out: str, *tokenizers: str) -> int:
    if name == "datatrove":
        return _datatrove(source, out, *tokenizers)
    with multiprocessing.Pool(WORKERS) as pool:
        if name == "decode_and_encode":
            work = functools.partial(_decode_and_encode, out, *tokenizers)
            return sum(pool.imap_unordered(work, _gpt2_documents(source)))
        work = functools.partial(_row_group, name, out, *tokenizers)
        return sum(pool.imap_unordered(work, _row_groups(source)))


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
