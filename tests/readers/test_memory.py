"""Memory follows the documents that are kept, not what is repeated or unused."""

import json
import random
import tracemalloc

import pyarrow as pa
import pytest
from pyarrow import feather

from shardmill.errors import ShardmillError
from shardmill.readers import ReadOptions, find_inputs, plan_ranges, read_documents
from shardmill.readers.formats import json as json_format
from tests.readers.reading import arrow, noise, parquet, read, write

MEGABYTE = 10**6


def batches(path, range_bytes=16 << 20, **options):
    options = ReadOptions(**options)
    for part in plan_ranges(find_inputs([path]), options, range_bytes):
        yield from read_documents(part, options)


def largest_batch(path, **options):
    """The most that Arrow and one batch held, and the length of each document."""
    before, peak, lengths = pa.total_allocated_bytes(), 0, []
    for batch in batches(path, **options):
        sizes = list(map(len, batch.texts))
        peak = max(peak, pa.total_allocated_bytes() - before + sum(sizes))
        lengths += sizes
    return peak, lengths


@pytest.mark.slow
@pytest.mark.parametrize("form", ["parquet", "nested parquet", "typed parquet", "arrow"])
def test_a_repeated_document_is_not_expanded_all_at_once(tmp_path, form):
    values, indices = [*noise(999, 10), "x" * 400_000], [*range(999), *[999] * 1000]
    column = pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), values)
    if form == "arrow":
        data = arrow({"text": column}, rows=2000)
    elif form == "nested parquet":
        data = parquet({"a": pa.StructArray.from_arrays([column], ["text"])}, store_schema=False)
    else:
        data = parquet({"text": column}, store_schema=form == "typed parquet")
    peak, lengths = largest_batch(write(tmp_path / "data", data))
    assert lengths == [len(values[n]) for n in indices]
    assert peak < 200 * MEGABYTE  # of 400 MB


@pytest.mark.parametrize("range_bytes", [150_000, 16 << 20])
def test_pieces_leave_the_batches_where_they_were(tmp_path, monkeypatch, range_bytes):
    rng = random.Random(0)
    texts = rng.choices(["x" * 300_000, "y" * 50_000, *noise(8)], k=1500)
    path = write(tmp_path / "a.parquet", parquet({"text": texts}))

    def edges():
        return [(batch.rows.tolist(), batch.input_bytes) for batch in batches(path, range_bytes)]

    in_pieces = edges()
    monkeypatch.setattr("shardmill.readers.formats.parquet._PIECE_BYTES", 1 << 60)
    monkeypatch.setattr("shardmill.readers.formats.parquet._EXPANSION_BYTES", 1 << 60)
    assert in_pieces == edges()


def test_an_unused_arrow_column_is_not_decompressed(tmp_path):
    table = pa.table({"image": [bytes(MEGABYTE)] * 20, "text": ["a"] * 20})
    feather.write_feather(table, tmp_path / "a.feather", compression="zstd")
    peak, lengths = largest_batch(tmp_path / "a.feather")
    assert lengths == [1] * 20 and peak < MEGABYTE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "frame", "item", "options"),
    [
        ("a.jsonl", '{"text": "ok", "x": [%s[]]}', "[],", {}),
        ("a.jsonl", '{"x": {"y": [%s1]}, "Text": "ok", "z": NaN}', '{"]":0.5}, ', {}),
        ("a.json", '[{"x": [%s1],\n"story": "ok"}]', "1.5,", {}),
        ("a.jsonl", '{"x": [%s1], "a": ["no", "ok"]}', '"ab",', {"template": "{a[1]}"}),
    ],
    ids=range(4),
)
def test_an_unused_json_field_is_not_parsed(tmp_path, monkeypatch, name, frame, item, options):
    monkeypatch.setattr(json_format, "_LINE_BYTES", 1000)  # tracing makes a huge record slow
    monkeypatch.setattr("shardmill.readers.formats.json_shortening._HUGE_BYTES", 1000)
    path = write(tmp_path / name, frame % (item * 110_000))
    read(path, **options)  # which compiles the patterns
    tracemalloc.start()
    try:
        texts = read(path, **options).texts
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert texts == ["ok"] and peak < 3 * path.stat().st_size + 2 * MEGABYTE


@pytest.mark.slow
def test_a_huge_record_keeps_its_meaning(tmp_path):
    path, numbers = tmp_path / "a.jsonl", list(range(700_000))
    write(path, json.dumps({"x": [*numbers, "last"], "text": "a"}))
    assert read(path, text_field="x[-1]").texts == ["last"]
    with pytest.raises(ShardmillError, match="malformed JSON"):
        read(write(path, path.read_text().replace('"last"', '"last",')))
    with pytest.raises(ShardmillError, match="records inside 'data'"):
        read(write(path, json.dumps({"version": "1.1", "data": [{"x": numbers}]})))


def test_running_out_of_memory_names_the_file(tmp_path, monkeypatch):
    def exhausted(_):
        raise MemoryError

    monkeypatch.setattr(json_format.orjson, "loads", exhausted)
    with pytest.raises(ShardmillError, match=r"a\.jsonl: ran out of memory"):
        read(write(tmp_path / "a.jsonl", '{"text": "a"}'), on_error="skip")
