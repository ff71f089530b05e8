"""Memory and open files do not grow with the data."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from shardmill import Loader
from shardmill.loader.fetch import mapped
from shardmill.loader.rows import partitions
from shardmill.loader.text_loader import TextLoader
from shardmill.shards.formats import llmc
from tests.loader.helpers import dataset, tokenizer, write_jsonl

MANY_SHARDS = """
import resource, sys, psutil
from shardmill import Loader
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
loader = Loader(sys.argv[1], seq_len=1024, batch_size=32)
for _ in range(2):
    ids = [int(next(loader).row_id.max()) for _ in range(150)]
    print(psutil.Process().memory_info().rss)
print(max(ids) * 1024)
print(sum(m.size for m in psutil.Process().memory_maps() if m.path.endswith(".bin")))
"""


def peak_bytes(make_loader):
    tracemalloc.start()
    try:
        for step, batch in enumerate(make_loader()):
            assert step % 8 or batch.position.shape == batch.x.shape
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_an_epoch_of_ten_times_the_data_takes_no_more_memory(tmp_path, packing):
    def peak(documents):
        path = dataset(tmp_path / str(documents), [[1] * 15] * documents, shard_size=200_000)
        settings = {"seq_len": 32, "batch_size": 64, "epochs": 1, "prefetch": 0}
        return peak_bytes(lambda: Loader(path, packing=packing, **settings))

    peak(10)  # imports and caches
    assert peak(82_000) - peak(8_200) < 220_000  # under 3 bytes for each added document


@pytest.mark.slow
def test_streaming_more_text_takes_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "_BUFFER_CHARACTERS", 100_000)

    def peak(rows):
        path = write_jsonl(tmp_path / f"{rows}.jsonl", [{"text": "ab " * 700}] * rows)
        settings = {"val_fraction": 0, "batch_size": 4, "epochs": 1, "prefetch": 0}
        return peak_bytes(lambda: TextLoader({path: 1}, tokenizer(), **settings))

    peak(10)
    assert peak(3900) < 1.2 * peak(1300)


@pytest.mark.slow
def test_100b_tokens_in_1000_shards_need_few_files_and_stay_within_the_budget(tmp_path):
    header = llmc.header(10**8, np.dtype("<u2"))
    for number in range(1000):
        with open(tmp_path / f"sparse_train_{number:06}.bin", "wb") as file:
            file.write(header + np.array([50256, 1, 2], "<u2").tobytes())
            file.truncate(len(header) + 2 * 10**8)
    printed = subprocess.check_output([sys.executable, "-c", MANY_SHARDS, tmp_path])
    early, late, furthest_token, mapped_bytes = map(int, printed.split())
    assert 0.99 < mapped_bytes / mapped.BUDGET_BYTES <= 1  # no more than that can be resident
    assert late - early < mapped.BUDGET_BYTES / 8
    assert furthest_token > 99 * 10**9
