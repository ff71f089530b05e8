"""Memory maps, their budget, positional reads, and reading ahead of both."""

import ctypes
import gc
import itertools
import mmap
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.shards import write_shard
from shardmill import Batch, Loader, ShardmillError
from shardmill.loader.fetch import mapped
from shardmill.loader.packing.packers import Packer
from shardmill.storage.caches import open_files
from tests.loader.helpers import contents, dataset, numbered, take
from tests.shards.test_stream import stream_over

BLOCK = 1 << 16
on_linux = pytest.mark.skipif(not psutil.LINUX, reason="looks at Linux's maps and page cache")


@pytest.fixture(autouse=True)
def budget(monkeypatch):
    """Call with the bytes that may be mapped, beyond what other tests' loaders still hold."""
    gc.collect()
    taken = sum(-(-size // BLOCK) * BLOCK for size in mapped._maps.values())
    return lambda size: monkeypatch.setattr(mapped, "BUDGET_BYTES", taken + size)


def mapped_bytes(folder):
    return sum(m.size for m in psutil.Process().memory_maps() if m.path.startswith(str(folder)))


@given(
    sizes=st.lists(st.integers(1, 50_000), min_size=1, max_size=5),
    dtype=st.sampled_from(["<u2", "<i8"]),
    blocks=st.integers(0, 6),
    files=st.integers(0, 2),
    data=st.data(),
)
def test_any_part_may_be_mapped_open_or_closed(
    tmp_path_factory, budget, sizes, dtype, blocks, files, data
):
    budget(blocks * BLOCK)
    source, whole = stream_over(tmp_path_factory.mktemp("s"), sizes, dtype)
    edge = st.integers(0, len(whole))
    ranges = np.array([[0, len(whole)], *data.draw(st.lists(st.tuples(edge, edge).map(sorted)))])
    with pytest.MonkeyPatch.context() as patch:
        room = len(open_files._kept_open) + files
        patch.setattr(open_files, "_room_for_files", lambda: room)
        reader = mapped.MappedStream(source, use_mmap=True)
    found = reader.gather(ranges[:, 0].copy(), ranges[:, 1] - ranges[:, 0])
    assert np.array_equal(found, np.concatenate([whole[start:stop] for start, stop in ranges]))


@pytest.mark.parametrize("edges", [(-1, 3), (5, 6), (10, 1), (1 << 40, 1)])
def test_a_range_outside_is_an_error_and_no_stray_read(tmp_path, edges):
    reader = mapped.MappedStream(stream_over(tmp_path, [5, 5], "<u2")[0], use_mmap=True)
    with pytest.raises(IndexError):
        reader.gather(np.array(edges[:1]), np.array(edges[1:]))


@on_linux
@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_loaders_share_one_budget_and_give_the_same_batches(tmp_path, budget, packing):
    documents = [[n % 4000] * (n % 300 + 1) for n in range(2000)]
    masks = [[at % 3 > 0 for at in range(len(document))] for document in documents]
    path = dataset(tmp_path, documents, masks=masks, shard_size=70_000)
    budget(3 * BLOCK)
    loaders = [Loader(path, packing=packing, seq_len=128, mmap=on) for on in (False, True, True)]
    expected = contents(take(loaders[0], 5))
    assert mapped_bytes(path) == 0
    assert contents(take(loaders[1], 5)) == contents(take(loaders[2], 5)) == expected
    assert 0 < mapped_bytes(path) <= 3 * BLOCK

    copy = pickle.loads(pickle.dumps(loaders[1]))
    expected = contents(take(loaders[1], 2))
    del loaders
    gc.collect()
    assert mapped_bytes(path) == 0
    assert contents(take(copy, 2)) == expected


def test_threads_that_map_together_keep_to_the_budget(tmp_path, budget, monkeypatch):
    source, make = stream_over(tmp_path, [BLOCK], "<u2")[0], mapped._map
    monkeypatch.setattr(mapped, "_map", lambda *more: time.sleep(0.05) or make(*more))
    budget(BLOCK)
    with ThreadPoolExecutor(3) as pool:
        readers = list(pool.map(mapped.MappedStream, [source] * 3, [True] * 3))
    assert len(readers) == 3 and sum(mapped._maps.values()) <= mapped.BUDGET_BYTES


def test_without_maps_a_shard_may_shrink_while_it_is_read(tmp_path):
    path = dataset(tmp_path, numbered([50] * 10))
    loader = Loader(path, seq_len=8, prefetch=0, mmap=False)
    next(loader)
    os.truncate(next(path.glob("*train*.bin")), 1100)
    with pytest.raises(ShardmillError, match="shorter than it should be"):
        next(loader)


def test_a_mapped_shard_outlives_its_replacement(tmp_path):
    shard = tmp_path / "train.bin"
    write_shard(shard, np.arange(50_000, dtype="<u2"))
    expected = [batch.x.tolist() for batch in take(Loader(shard, seq_len=8), 3)]
    loader = Loader(shard, seq_len=8, prefetch=0)
    first = take(loader, 1)
    write_shard(shard, np.arange(9, dtype="<u2"))  # as every writer of ours does: by rename
    assert [batch.x.tolist() for batch in first + take(loader, 2)] == expected


def cached_pages(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as view:
        pages = (ctypes.c_ubyte * -(-len(view) // mmap.PAGESIZE))()
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(view)))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(view)), pages) == 0
    return np.array(pages) & 1


@on_linux
@pytest.mark.parametrize("use_mmap", [True, False])
def test_the_next_batch_is_read_from_the_disk_before_it_is_asked_for(tmp_path, use_mmap):
    shard = tmp_path / "train.bin"
    write_shard(shard, np.full(50_000_000, 50256, "<u2"))
    settings = {"seq_len": 64, "batch_size": 128, "prefetch": 0, "rank": 1, "world_size": 2}
    second = take(Loader(shard, mmap=False, **settings), 2)[1]
    loader = Loader(shard, mmap=use_mmap, **settings)
    with shard.open("rb") as file:
        os.fdatasync(file.fileno())  # only pages that are on the disk can be dropped
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_pages(shard).mean() > 0.5:
        pytest.skip("this file system keeps files in memory")
    next(loader)
    pages, deadline = (1024 + second.row_id * 128) // mmap.PAGESIZE, time.monotonic() + 10
    while not cached_pages(shard)[pages].all():
        assert time.monotonic() < deadline
    assert cached_pages(shard).mean() < 0.5


def test_position_is_made_and_pinned_in_the_prefetch_thread(tmp_path, monkeypatch):
    path, threads, make = dataset(tmp_path, numbered([7, 30, 2] * 20)), [], Batch.position.func
    expected = next(Loader(path, seq_len=8, prefetch=0)).position

    def spy(batch):
        threads.append(threading.current_thread())
        return make(batch)

    monkeypatch.setattr(Batch.position, "func", spy)
    with Loader(path, seq_len=8, position=True) as loader:
        batch = next(loader)
    assert batch.position.equal(expected)
    assert threads and threading.current_thread() not in threads
    monkeypatch.setattr("torch.Tensor.pin_memory", lambda _: "pinned")
    assert batch.pin_memory().position == "pinned"


@given(st.lists(st.integers(0, 40), max_size=60), st.integers(1, 25))
def test_the_packer_puts_each_document_in_the_fullest_row_with_room(lengths, seq_len):
    rows = []
    for number in sorted(range(len(lengths)), key=lambda n: -(lengths[n] % seq_len)):
        if rest := lengths[number] % seq_len:
            fitting = [row for row in rows if sum(row.values()) + rest <= seq_len]
            if not fitting:
                rows.append({})
            max(fitting or rows[-1:], key=lambda row: sum(row.values()))[number] = rest
    full = [[{n: seq_len}] * (length // seq_len) for n, length in enumerate(lengths)]

    packed = Packer("best-fit", seq_len).add([(n, 0, length) for n, length in enumerate(lengths)])
    found = [{number: stop - start for number, start, stop in row} for row in packed]
    assert found == [*itertools.chain(*full), *rows]
