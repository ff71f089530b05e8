"""However a file is cut into ranges, its documents and their row numbers are the same."""

import gc
import json
import re
import tracemalloc

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.readers import ReadOptions, find_inputs, plan_ranges, read_documents
from shardmill.storage.stores.disk import CHUNK_BYTES
from tests.readers.reading import arrow, jsonl, noise, parquet, read, write

sizes = st.integers(1, 60)


@pytest.fixture(scope="module")
def new_file(tmp_path_factory):
    return lambda name, data: write(tmp_path_factory.mktemp("ranges") / name, data)


@given(st.lists(st.none() | st.text(min_size=1)), st.sampled_from(["", "\ufeff"]), sizes)
def test_json_lines(new_file, texts, mark, range_bytes):
    data = "\n".join("" if text is None else json.dumps({"text": text}) for text in texts)
    result = read(new_file("a.jsonl", mark + data), range_bytes=range_bytes)
    expected = [(line, text) for line, text in enumerate(texts, 1) if text]
    assert list(zip(result.rows, result.texts, strict=True)) == expected


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["a", "b", "é", "\n", "\n\n", "\r\n", "\r", "--"]), max_size=40),
    st.sampled_from(["\n", "\n\n", "aba", "\n--\n", "-"]),
    st.integers(1, 12),
)
def test_separated_text(new_file, parts, separator, range_bytes):
    text = "".join(parts)
    result = read(new_file("a.txt", text), separator=separator, range_bytes=range_bytes)
    characters = re.findall(r"\r?\r?\n|.", text, re.S)  # a line end counts as one
    plain = "".join("\n" if character[-1] in "\r\n" else character for character in characters)
    edges = [0, *(at for cut in re.finditer(separator, plain) for at in cut.span()), len(plain)]
    segments = ["".join(characters[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    expected = [(row, text) for row, text in enumerate(segments, 1) if text.strip("\r\n")]
    assert list(zip(result.rows, result.texts, strict=True)) == expected


@pytest.mark.parametrize(
    "save",
    [
        lambda columns, rows: parquet(columns, row_group_size=rows),
        lambda columns, rows: arrow(columns, pa.ipc.new_stream, rows),
        lambda columns, rows: arrow(columns, pa.ipc.new_file, rows),
    ],
    ids=["parquet", "arrow stream", "arrow file"],
)
@given(st.lists(st.none() | st.text(), min_size=1, max_size=50), sizes, st.integers(1, 500))
def test_columns(new_file, save, texts, group_rows, range_bytes):
    path = new_file("data", save({"text": texts}, group_rows))
    result = read(path, range_bytes=range_bytes)
    expected = [(row, text) for row, text in enumerate(texts, 1) if text]
    assert list(zip(result.rows, result.texts, strict=True)) == expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@pytest.mark.parametrize("range_bytes", [3 << 20, 1 << 30])
def test_rows_that_are_read_in_parts_keep_their_numbers(new_file, name, range_bytes):
    texts = ["a", "b" * 5_000_000, "c", "d" * 5_000_000]
    data = jsonl(texts).rstrip() if name == "a.jsonl" else "\n".join(texts)
    result = read(new_file(name, data), separator="\n", range_bytes=range_bytes)
    assert (result.texts, result.rows) == (texts, [1, 2, 3, 4])


@pytest.mark.parametrize("end", ["\r", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("back", range(1, 7))
def test_a_line_end_across_two_chunks_is_one(new_file, end, back):
    texts = ["a" * (CHUNK_BYTES - back), "b"]
    assert read(new_file("a.txt", (2 * end).join(texts)), separator="\n\n").texts == texts


@pytest.mark.parametrize(
    "save",
    [
        lambda texts: ("a.jsonl", jsonl(texts)),
        lambda texts: ("a.txt", "\n".join(texts)),
        lambda texts: ("a.parquet", parquet({"text": texts}, row_group_size=100)),
        lambda texts: ("a.parquet", parquet({"text": texts})),
        lambda texts: ("a.arrow", arrow({"text": texts}, rows=100)),
    ],
    ids=["jsonl", "text", "row groups", "one row group", "arrow"],
)
def test_a_big_file_gives_even_ranges_whose_batches_never_vary(new_file, save):
    texts, options = noise(12_000), ReadOptions(separator="\n")
    [file] = find_inputs([new_file(*save(texts))])
    ranges = list(plan_ranges([file], options, 3 << 20))
    forwards = [list(read_documents(file_range, options)) for file_range in ranges]
    backwards = [list(read_documents(file_range, options)) for file_range in reversed(ranges)][::-1]

    def contents(reading):
        return [batch.texts for batches in reading for batch in batches]

    assert contents(forwards) == contents(backwards)
    assert [text for batch in contents(forwards) for text in batch] == texts
    assert len(ranges) >= 3
    assert max(map(len, contents(forwards))) <= 2200
    assert sum(file_range.size for file_range in ranges) == file.size
    assert sum(b.input_bytes for batches in forwards for b in batches) > 0.99 * file.size


def test_a_range_leaves_nothing_behind(new_file):
    options = ReadOptions()
    files = find_inputs([new_file("a.jsonl", jsonl(noise(3000)))])
    gc.disable()  # a worker makes few objects, so its collector seldom runs
    tracemalloc.start()
    try:
        for file_range in plan_ranges(files, options, 50_000):
            assert sum(batch.rows_read for batch in read_documents(file_range, options))
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
        gc.enable()
