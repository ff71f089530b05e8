"""A byte of a dataset flips, before or while it is read. No reader gives a wrong result."""

import contextlib
import itertools
import os
import random
import shutil
from unittest import mock

import pytest

import shardmill
from shardmill.errors import ShardmillError
from shardmill.loader.fetch.mapped import MappedStream
from shardmill.storage.caches import pages
from shardmill.storage.listed import ListedFile
from tests.commands import attempt, contents
from tests.curating import sentences
from tests.datasets import byte_tokenizer, make_dataset, without_block_sums
from tests.loader import helpers
from tests.marks import soak
from tests.models import make_run, small_model
from tests.servers import http_server
from tests.training.checkpoint.test_damage import KEYWORDS
from tests.training.runs import column

pytestmark = pytest.mark.usefixtures("inline_workers")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Has a model, and datasets that have shards of several blocks, and some copies."""
    home, rng = tmp_path_factory.mktemp("flips"), random.Random(0)
    documents = [list(text.encode()) for text in sentences(40, lengths=(5, 40))]
    train = documents[10:] + documents[20:25]
    masks = [rng.choices([0, 1], k=len(document)) for document in train]
    make_dataset(home / "chat", train, documents[:10], masks=masks, shard_size=2500)
    columns = {"size": [len(document) for document in train + documents[:10]]}
    make_dataset(home / "text", train, documents[:10], shard_size=2500, columns=columns)
    make_run(home / "model", small_model(), byte_tokenizer())
    byte_tokenizer(300).save(home / "other")
    return home


def command(*words):
    ended = attempt("shardmill", *words)
    if ended.status:
        raise ShardmillError(ended.err)
    return ended.out


def written(out):
    """All but the manifest, which has the source's address and versions."""
    return {name: data for name, data in contents(out).items() if name != "manifest.json"}


def loader(**settings):
    def read(source, out, home):
        cache = {"cache_dir": out} if settings.get("cache_dir") else {}
        with shardmill.Loader(
            source, seq_len=500, batch_size=4, epochs=1, **settings | cache
        ) as it:
            return helpers.contents(list(it))

    return read


def documents(source, out, home):
    data = shardmill.open(source)
    return [(data.text(n), data.origin(n)) for n in range(0, len(data), 2)]


def retokenize(source, out, home):
    command("retokenize", source, out, home / "other")
    return written(out)


def convert(source, out, home):
    command("convert", source, out, "--to", "datatrove")
    return written(out)


def curate(source, out, home):
    command("curate", source, "--out", out, "--dedup", "exact")
    return written(out)


def search(source, out, home):
    return command("search", source, "ab")


def evaluate(source, out, home):
    return command("evaluate", home / "model", "--shards", source, "--json")


def train(source, out, home):
    with mock.patch("shardmill.training.data.shard_check.EAGER_BYTES", 0):
        run = shardmill.train(
            source, out=out, steps=3, log_every=1, **KEYWORDS | {"seq_len": 128, "batch_size": 8}
        )
    return column(run.metrics)


READERS = {
    "concat": loader(prefetch=0),
    "best-fit": loader(packing="best-fit"),
    "no maps": loader(mmap=False),
    "cache": loader(cache_dir=True, packing="best-fit"),
    **{f.__name__: f for f in (documents, retokenize, convert, curate, search, evaluate, train)},
}


@contextlib.contextmanager
def before_read(number, action):
    """Call `action` before that read of a dataset, counted from 0. Yields the count of reads."""
    reads = itertools.count()

    def counted(read):
        def call(*arguments):
            if next(reads) == number:
                action()
            return read(*arguments)

        return call

    with (
        mock.patch.object(ListedFile, "read_ranges", counted(ListedFile.read_ranges)),
        mock.patch.object(MappedStream, "fill_rows", counted(MappedStream.fill_rows)),
    ):
        yield reads


def flip(path, at, bits):
    """As a failing disk does it: in place, and with no new modification time."""
    before = path.stat()
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ bits]), at)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
@pytest.mark.parametrize(("flips", "is_old"), [(3, False), soak(60, False), soak(30, True)])
@pytest.mark.parametrize("place", ["disk", "web"])
@pytest.mark.parametrize("reader", READERS)
def test_the_result_is_right_or_the_error_names_the_file(
    home, tmp_path, reader, place, flips, is_old
):
    rng, sound = random.Random(f"{reader} {place}"), "text" if reader == "retokenize" else "chat"
    data = shutil.copytree(home / sound, tmp_path / "d")
    files = sorted(path for path in data.rglob("*") if path.is_file())
    if is_old:  # whose manifest has no checksum of its own
        without_block_sums(data)
        files = [path for path in files if path.exists() and path.name != "manifest.json"]
    split = "val" if reader == "evaluate" else "train"
    outs, errors = (tmp_path / f"out{n}" for n in itertools.count()), 0
    with http_server(tmp_path) as web:
        source = f"{web.url}/d" if place == "web" else data
        with before_read(-1, None) as reads:
            expected = READERS[reader](source, next(outs), home)
        count = next(reads)
        for trial in range(flips):
            path, bits = rng.choice(files), 1 << rng.randrange(8)
            at = rng.randrange(path.stat().st_size)
            if trial == 0:  # one that must be noticed
                path, at = min(data.glob(f"*_{split}_*.bin")), 1500
            name = path.relative_to(data)
            pages._store.reset()  # as in a new process
            when = rng.randrange(count) if trial % 2 else -1
            if when < 0:
                flip(path, at, bits)
            try:
                with before_read(when, lambda: flip(path, at, bits)):  # noqa: B023
                    found = READERS[reader](source, next(outs), home)
            except ShardmillError as error:
                assert f"{name} " in str(error), (name, at, when)
                errors += 1
            else:
                assert found == expected, (name, at, when)
            shutil.copy2(home / sound / name, path)
    assert errors


def test_a_damaged_file_of_columns_is_named(home, tmp_path):
    data = shutil.copytree(home / "text", tmp_path / "d")
    path = max(data.glob("columns/*_train_*"))
    flip(path, 20, 1)
    for read in (
        lambda: command("verify", data),
        lambda: command("convert", data, tmp_path / "text.jsonl", "--to", "jsonl"),
        shardmill.open(data).columns,
    ):
        with pytest.raises(ShardmillError, match=f"columns/{path.name} "):
            read()
