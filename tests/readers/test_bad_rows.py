"""No row is lost without a count, and a bad one is named by file and line."""

import bz2
import gzip
import io
import lzma
import os
import struct
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from shardmill.errors import ShardmillError
from shardmill.readers import ReadOptions, find_inputs, plan_ranges, read_documents
from tests.readers.reading import arrow, jsonl, noise, parquet, read, write

GOOD = b'{"text": "good"}\n'
OFFSETS, OFFSETS_DAMAGED = struct.pack("<3i", 0, 2, 4), struct.pack("<3i", 0, 1 << 30, 4)


def unchecked_strings(values):
    return pa.array(values, pa.binary()).view(pa.string())


@pytest.mark.parametrize(
    ("name", "data", "where", "reason"),
    [
        ("a.jsonl", GOOD + b'\n{"text": "cut\n' + GOOD, "line 3", "malformed"),
        ("a.jsonl", b'{"text" "x"}\n' + GOOD * 2, "line 1", "malformed"),
        ("a.jsonl", GOOD * 2 + b'{"text": 7}', "line 3", "malformed"),
        ("a.jsonl", GOOD + b"[1]\n" + GOOD, "line 2", "malformed"),
        ("a.jsonl", GOOD + b'{"text": "caf\xe9"}\n' + GOOD, "line 2", "invalid UTF-8"),
        ("a.jsonl", GOOD + b"[" * 100_000 + b"\n" + GOOD, "line 2", "too deep"),
        ("a.json", b'["good",\n{"text": oops},\n"good"]', "row 2.*line 2", "malformed"),
        ("a.json", b'["good", {"a": no, "b": [{}, {"text": "c"}]}, "good"]', "row 2", "malformed"),
        ("a.json", b'["good", ' + b"[" * 2000 + b"]" * 2000 + b', "good"]', "row 2", "too deep"),
        ("a.json", b'["good", "good", "go', "row 3", "damaged file"),
        ("a.csv", b'id,text\n1,good\n"2\n",a,b\n3,good\n', "line 3", "malformed"),
        ("a.csv", b"id,text\n1,good\n2,caf\xe9\n3,good\n", "line 3", "invalid UTF-8"),
        ("a.csv", b'id,text\n1,good\n2,good\n3,"cut\noff', "line 4", "malformed"),
        ("a.arrow", arrow({"text": ["good"] * 3}, rows=1)[:-20], "row 3", "damaged file"),
        (
            "a.arrow",
            arrow({"text": unchecked_strings([b"good", b"\xe9", b"good"])}),
            "row 2",
            "invalid UTF-8",
        ),
        ("a.txt", b"good||one\ncaf\xe9||good", "row 2: line 2 of", "invalid UTF-8"),
        (
            "a.parquet",
            parquet({"text": unchecked_strings([b"good", b"\xe9", b"good"])}, row_group_size=1),
            "row 2",
            "invalid UTF-8",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("range_bytes", [0, 1 << 20])
def test_a_bad_row_stops_the_job_or_is_counted(tmp_path, name, data, where, reason, range_bytes):
    path = write(tmp_path / name, data)
    options = {"separator": "||", "range_bytes": range_bytes or len(data) // 4}
    with pytest.raises(ShardmillError, match=f"{path}, {where}.*--on-error skip"):
        read(path, **options)
    result = read(path, on_error="skip", **options)
    assert (result.texts, result.skipped, len(result.problems)) == (["good"] * 2, {reason: 1}, 1)


def test_null_and_empty_documents_are_counted(tmp_path):
    texts = ["a", None, "", " ", "b"]
    write(tmp_path / "a.jsonl", jsonl(texts) + '{"id": 9}\n')
    write(tmp_path / "b.parquet", parquet({"text": texts}))
    write(tmp_path / "c.txt", "")
    result = read(tmp_path)
    assert (result.texts, result.rows) == (["a", " ", "b"] * 2, [1, 4, 5] * 2)
    assert result.skipped == {"null": 2, "empty": 3, "missing field": 1}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", ""),
        ("a.json", "[]"),
        ("a.csv", "id,text\n"),
        ("a.csv", "\n"),
        ("a.jsonl.gz", gzip.compress(b"")),
        ("a.parquet", parquet({"text": pa.array([], pa.string())})),
    ],
    ids=range(6),
)
def test_a_file_may_have_no_rows(tmp_path, name, data):
    result = read(write(tmp_path / name, data), range_bytes=10)
    assert (result.texts, result.skipped) == ([], {})


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", rb'{"text": "a\ud800\ud83d\ude00"}'),
        ("a.txt", "a\ud800😀".encode(errors="surrogatepass")),
        ("a.csv", "text\na\ud800😀".encode(errors="surrogatepass")),
        ("a.parquet", parquet({"text": unchecked_strings([b"a\xed\xa0\x80\xf0\x9f\x98\x80"])})),
    ],
    ids=range(4),
)
def test_lone_surrogates_are_replaced_and_counted(tmp_path, name, data):
    result = read(write(tmp_path / name, data))
    assert (result.texts, result.repaired) == (["a\ufffd😀"], 1)


@pytest.mark.parametrize(
    "compress",
    [gzip.compress, zstandard.compress, lambda data: bz2.compress(data, 1), lzma.compress],
    ids=["gzip", "zstd", "bzip2", "xz"],
)
def test_a_truncated_archive_keeps_what_came_before(tmp_path, compress):
    texts = noise(400)
    data = compress(jsonl(texts).encode())
    path = write(tmp_path / "a.jsonl", data[: len(data) * 3 // 4])
    result = read(path, on_error="skip")
    assert len(result.texts) > 100 and result.texts == texts[: len(result.texts)]
    assert result.skipped == {"damaged file": 1}
    with pytest.raises(ShardmillError, match=f"line {len(result.texts) + 1}: .* truncated"):
        read(path)
    with pytest.raises(ShardmillError, match="truncated"):
        read(write(path, data[:-1]))
    with pytest.raises(ShardmillError, match="damaged from here on"):  # in a second member
        read(write(path, data + b"?" + data[1:]))


def test_a_damaged_row_group_spares_the_others(tmp_path):
    texts = noise(30)
    data = bytearray(parquet({"text": texts}, row_group_size=10, write_page_checksum=True))
    data[pq.read_metadata(io.BytesIO(data)).row_group(1).column(0).data_page_offset - 500] ^= 1
    path = write(tmp_path / "a.parquet", bytes(data))
    result = read(path, on_error="skip")
    assert (result.texts, result.skipped) == (texts[:10] + texts[20:], {"damaged file": 10})
    with pytest.raises(ShardmillError, match="row 11: the rest of this row group is damaged"):
        read(path, range_bytes=10_000)


def zipped():
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("a.jsonl", GOOD)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "problem"),
    [
        ("a.parquet", parquet({"text": noise(9)})[:-100], "truncated or damaged"),
        ("a.arrow", b"\xff\xff\xff\xff\x70\0\0\0abc", "truncated or damaged"),
        ("a.arrow", arrow({"text": ["ab", "cd"]}).replace(OFFSETS, OFFSETS_DAMAGED), "damaged"),
        ("a.zip", zipped(), "unpack it"),
        ("a.pdf", b"%PDF-1.7\n", "not text"),
        ("a.csv", "1,Once upon a time.\n2,The end.\n", "no header"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, data, problem):
    with pytest.raises(ShardmillError, match=f"{name}.*{problem}"):
        read(write(tmp_path / name, data), range_bytes=100)


@pytest.mark.parametrize("data", [GOOD * 9, parquet({"text": noise(9)})], ids=["jsonl", "parquet"])
def test_a_file_that_changes_is_not_mixed_in(tmp_path, data):
    path, options = write(tmp_path / "data", data), ReadOptions(on_error="skip")
    *_, file_range = plan_ranges(find_inputs([path]), options, 50)
    os.utime(path, (0, 0))
    with pytest.raises(ShardmillError, match="changed while it was in use"):
        list(read_documents(file_range, options))
