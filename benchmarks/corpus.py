"""Provides the text that the benchmarks read, in the formats and amounts that they need."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.ops.prepare.recipes import stdlib_paths


def embedded_corpus(work: Path) -> Path:
    """Write the source of Python's standard library as four Parquet files."""
    texts = [Path(path).read_bytes().decode() for path in stdlib_paths()]
    texts, folder = [text for text in texts if text], work / "corpus"
    folder.mkdir()
    for number in range(4):
        pq.write_table(pa.table({"text": texts[number::4]}), folder / f"{number}.parquet", 50)
    return folder


def documents(file: Path) -> Iterator[str]:
    for batch in pq.ParquetFile(file).iter_batches(1000, columns=["text"]):
        yield from filter(None, batch["text"].to_pylist())


def all_documents(corpus: Path) -> Iterator[str]:
    for file in sorted(corpus.glob("*.parquet")):
        yield from documents(file)


def in_form(corpus: Path, form: str, work: Path) -> Path:
    """Return a folder that holds the corpus as parquet, jsonl or jsonl.zst."""
    if form == "parquet":
        return corpus
    folder = work / form
    folder.mkdir(exist_ok=True)
    for file in corpus.glob("*.parquet"):
        with pa.output_stream(folder / f"{file.stem}.{form}") as stream:
            for text in documents(file):
                stream.write(orjson.dumps({"text": text}) + b"\n")
    return folder


def ten_copies(folder: Path, form: str, work: Path) -> Path:
    copies = work / f"ten-{form}"
    if not copies.exists():
        copies.mkdir()
        for number in range(10):
            for file in folder.glob(f"*.{form}"):
                # Links would not do: prep reads a file once, however many links lead to it.
                shutil.copyfile(file, copies / f"{number}-{file.name}")
    return copies
