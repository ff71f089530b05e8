"""Times `prep fineweb` from a slowed mock of the Hub, beside the same files on a disk."""

import itertools
import shutil
import tempfile
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.corpus import all_documents
from benchmarks.jobs import Program, in_turns, ours
from benchmarks.table import Row
from shardmill.console import byte_size
from tests.hub import hub_server

FILES = 3  # they fit in one page of the mock's listing, as FineWeb's 15 do in the Hub's
TEXT_BYTES = 750_000_000  # in each file. FineWeb's have about 3.3 GB


def run(corpus: Path, work: Path) -> list[Row]:
    with tempfile.TemporaryDirectory(dir=work) as repo:
        folder = Path(repo, "sample/10BT")
        folder.mkdir(parents=True)
        write_like_fineweb(corpus, folder / "000_00000.parquet")
        for number in range(1, FILES):
            shutil.copyfile(folder / "000_00000.parquet", folder / f"{number:03}_00000.parquet")
        size = byte_size(sum(file.stat().st_size for file in folder.iterdir()))
        with hub_server("HuggingFaceFW/fineweb", repo) as hub:
            hub.slow_down()
            remote, local = in_turns(work, _fineweb(env=hub.env), _fineweb("--input", folder))
    if remote.tokens != local.tokens:
        raise RuntimeError(f"{remote.tokens:,} tokens from the Hub, {local.tokens:,} from a disk")
    job = f"prep fineweb, Llama-3, {size} from a Hub at 300 ms and 40 MB/s a connection"
    rate = f"{local.seconds / remote.seconds:.0%} of the rate"
    return [Row(job, str(remote), "the same files on a disk", str(local), rate)]


def write_like_fineweb(corpus: Path, path: Path) -> None:
    """Write FineWeb's nine columns, in snappy row groups of 1,000 rows. The text repeats."""
    texts = list(all_documents(corpus))
    endless, written = itertools.cycle(texts), 0
    with pq.ParquetWriter(path, _row_group(texts[:1], 0).schema) as writer:
        while written < TEXT_BYTES:
            group = _row_group(list(itertools.islice(endless, 1000)), written)
            writer.write_table(group)
            written += group["text"].nbytes


def _row_group(texts: list[str], first: int) -> pa.Table:
    numbers, count = range(first, first + len(texts)), len(texts)
    return pa.table({
        "text": texts,
        "id": [f"<urn:uuid:{uuid.uuid5(uuid.NAMESPACE_OID, str(n))}>" for n in numbers],
        "dump": ["CC-MAIN-2024-10"] * count,
        "url": [f"https://example.org/pages/{n}" for n in numbers],
        "date": ["2024-02-20T21:10:55Z"] * count,
        "file_path": [f"s3://crawl/segments/{n // 100}.warc.gz" for n in numbers],
        "language": ["en"] * count,
        "language_score": [1 - n % 997 / 3000 for n in numbers],
        "token_count": [len(text) // 4 for text in texts],
    })  # fmt: skip


def _fineweb(*flags: object, env: dict[str, str] | None = None) -> Program:
    return lambda out: ours(
        out, "prep", "fineweb", "--tokenizer", "llama", "--out", out, *flags, env=env
    )
