"""Each form in which people have their data gives the documents of the clean file."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import sys
from types import SimpleNamespace

import pyarrow as pa
import pytest
import zstandard
from pyarrow import feather

from shardmill.errors import SettingError, ShardmillError
from shardmill.readers import ReadOptions, formats
from shardmill.readers.rows import in_batches
from tests.readers.reading import TEXTS, arrow, jsonl, parquet, read, write

RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
CLEAN = jsonl(TEXTS).encode()
SEPARATOR = "<|sep|>"


def table(header=("id", "text"), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *enumerate(TEXTS)])
    return out.getvalue()


def feather_file():
    sink = io.BytesIO()
    feather.write_feather(pa.table({"text": TEXTS}), sink, compression="lz4", chunksize=3)
    return sink.getvalue()


def long_window(data):
    """As `zstd --long=31` writes from a pipe. A decoder refuses this unless it is told not to."""
    settings = zstandard.ZstdCompressionParameters(window_log=31, enable_ldm=True)
    compressor = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    return compressor.compress(data) + compressor.flush()


def in_two_members(compress):
    return lambda data: compress(data[:51]) + compress(data[51:])


FORMS = {
    "clean.jsonl": CLEAN,
    "escaped.ndjson": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank-lines.jsonl": b"\n \n" + CLEAN.replace(b"\n", b"\n\n\t\r\n"),
    "no-final-newline.jsonl": CLEAN.rstrip(),
    "joined-with-boms.jsonl": b"".join(codecs.BOM_UTF8 + line for line in io.BytesIO(CLEAN)),
    "UPPER.JSONL": CLEAN,
    "c4.json.gz": gzip.compress(CLEAN),
    "part-00000": CLEAN,
    "strings.jsonl": "".join(json.dumps(text) + "\n" for text in TEXTS),
    "nan.jsonl": "".join(json.dumps(r | {"score": float("nan")}) + "\n" for r in RECORDS),
    "content.jsonl": jsonl(TEXTS, "Content"),
    "only-string.jsonl": jsonl(TEXTS, "story"),
    "array.json": json.dumps(RECORDS),
    "array-named.jsonl": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "array-of-strings.json": json.dumps(TEXTS),
    "jq.json": "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS),
    "comma.csv": table(),
    "UPPER.CSV": table(("ID", " Text ")),
    "semicolons.csv": table(delimiter=";"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "excel-hint.csv": "sep=;\r\n" + table(delimiter=";"),
    "title.csv": "My corpus, first draft\r\n\r\n" + table(),
    "padded-title.csv": "Export;\r\n" + table(("id", "story"), delimiter=";"),
    "blank-lines.csv": table(("id", "story")) + "  \r\n",
    "no-final-newline.csv": table().rstrip(),
    "empty-rows.csv": table() + ",\r\n\r\n",
    "pandas-index.csv": table(("", "text")),
    "tabs.tsv": table(delimiter="\t"),
    "tabs-named.csv": table(delimiter="\t"),
    "plain.parquet": parquet({"text": TEXTS}),
    "UPPER.PARQUET": parquet({"id": range(len(TEXTS)), "TEXT": TEXTS}, row_group_size=3),
    "large.parquet": parquet({"text": pa.array(TEXTS, pa.large_string())}, compression="zstd"),
    "view.parquet": parquet({"text": pa.array(TEXTS, pa.string_view())}),
    "dictionary.parquet": parquet({"text": pa.array(TEXTS).dictionary_encode()}),
    "binary.parquet": parquet({"text": [text.encode() for text in TEXTS]}),
    "parquet-named.json": parquet({"text": TEXTS}),
    "packed.parquet.gz": gzip.compress(parquet({"text": TEXTS})),
    "stream.arrow": arrow({"text": TEXTS}),
    "file.arrow": arrow({"text": pa.array(TEXTS, pa.large_string())}, pa.ipc.new_file),
    "dictionary.arrow": arrow({"text": pa.array(TEXTS).dictionary_encode()}),
    "lz4.feather": feather_file(),
}
COUNTED = {
    "title.csv": {"above the header": 1},
    "padded-title.csv": {"above the header": 1},
    "empty-rows.csv": {"empty": 1},
}
WRAPPINGS = {
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "gzip": gzip.compress,
    "gzip members": in_two_members(gzip.compress),
    "zstd frames": in_two_members(zstandard.compress),
    "bzip2 members": in_two_members(bz2.compress),
    "xz members": in_two_members(lzma.compress),
    "padded xz members": in_two_members(lambda data: lzma.compress(data) + bytes(4)),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("range_bytes", [40, 1 << 20])
def test_form(tmp_path, name, range_bytes):
    result = read(write(tmp_path / name, FORMS[name]), range_bytes=range_bytes)
    assert (result.texts, result.skipped) == (TEXTS, COUNTED.get(name, {}))


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_compression_goes_by_content(tmp_path, wrapping):
    wrap = WRAPPINGS[wrapping]
    for name in ("clean.jsonl", "array.json", "comma.csv"):
        plain = write(tmp_path / name, FORMS[name]).read_bytes()
        assert read(write(tmp_path / name, wrap(plain)), range_bytes=40).texts == TEXTS
    text = write(tmp_path / "a.txt", wrap(SEPARATOR.join(TEXTS).encode()))
    assert read(text, separator=SEPARATOR, range_bytes=40).texts == TEXTS
    assert read(text).texts == [SEPARATOR.join(TEXTS)]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "café “€”"), ("Shift-JIS", "表ソ能"), ("utf-16", "日本語"), ("utf-32-be", "é")],
)
def test_a_named_encoding(tmp_path, encoding, text):
    """The second bytes of the Shift JIS characters are backslashes."""
    texts = [text, f"{text} {text}"]
    files = {
        "a.jsonl": jsonl(texts),
        "a.json": json.dumps(texts, ensure_ascii=False),
        "a.csv": "\n".join(["text", *texts]),
        "a.txt": "\n".join(texts),
    }
    for name, data in files.items():
        for wrap in (bytes, gzip.compress):
            path = write(tmp_path / name, wrap(data.encode(encoding)))
            assert read(path, encoding=encoding, separator="\n", range_bytes=9).texts == texts


@pytest.mark.parametrize(
    "data",
    [
        FORMS["plain.parquet"],
        FORMS["packed.parquet.gz"],
        FORMS["file.arrow"],
    ],
    ids=range(3),
)
def test_a_named_encoding_leaves_binary_files_alone(tmp_path, data):
    assert read(write(tmp_path / "data", data), encoding="cp1252", range_bytes=40).texts == TEXTS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_no_encoding_is_guessed(tmp_path, name, encoding):
    data = {"a.txt": "café", "a.csv": "id,text\n1,café\n"}.get(name, '{"text": "café"}')
    path = write(tmp_path / name, data.encode(encoding))
    with pytest.raises(ShardmillError, match=f"{name}.*as UTF-8, or read it apart.*--encoding"):
        read(path)
    assert read(path, encoding=encoding).texts == ["café"]


def test_mistakes_about_the_encoding(tmp_path):
    path = write(tmp_path / "a.jsonl", b'"caf\xe9"\n"\xc3\x81"\n"ok"\n')  # cp1252 has no 0x81
    with pytest.raises(ShardmillError, match=r"a\.jsonl is not cp1252 text.*check --encoding"):
        read(path, encoding="windows-1252", on_error="skip")
    with pytest.raises(ShardmillError, match="is not utf-16 text"):
        read(write(path, "日本語".encode("utf-16-be")), encoding="utf-16")  # which byte order?
    for name in ("cp1525", "hex", ""):
        with pytest.raises(SettingError, match=f"encoding: '{name}' is not a known"):
            ReadOptions(encoding=name)


def test_an_unset_encoding_is_not_stored():
    assert "encoding" not in ReadOptions().to_dict()
    assert ReadOptions(encoding="Windows-1252").to_dict()["encoding"] == "cp1252"


def test_zstd_with_a_long_window(tmp_path):
    data = long_window(CLEAN)
    assert zstandard.get_frame_parameters(data).window_size == 1 << 31
    assert read(write(tmp_path / "a.jsonl.zst", data)).texts == TEXTS


def test_a_file_for_each_document(tmp_path):
    for number, text in enumerate(TEXTS):
        write(tmp_path / f"{number}.{('txt', 'MD')[number % 2]}", text)
    assert read(tmp_path).texts == TEXTS


@pytest.mark.slow
def test_a_saved_dataset_without_its_caches(tmp_path):
    import datasets

    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "from the cache"})
    assert list(tmp_path.glob("cache-*"))
    assert read(tmp_path).texts == TEXTS


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_table_that_pandas_wrote_as_json(tmp_path, orient, indent):
    import pandas as pd

    texts = [*TEXTS, "x" * 70_000]
    frame = pd.DataFrame({"id": range(len(texts) + 1), "text": [*texts, None]})
    path = write(tmp_path / "a.json", frame.to_json(orient=orient, indent=indent))
    result = read(path, range_bytes=1000)
    assert (result.texts, result.skipped) == (texts, {"null": 1})


def test_records_with_numbered_parts_are_no_table(tmp_path):
    record = json.dumps({"pages": {"0": "a", "1": "b"}}) + "\n"
    assert read(write(tmp_path / "a.json", record), text_field="pages.1").texts == ["b"]
    assert read(write(tmp_path / "a.json", record * 2), template="{pages}").rows == [1, 2]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ('id\ttext\n1\t"Stop", she said.\n2\t"unclosed\n', ['"Stop", she said.', '"unclosed']),
        ('id, text\n1, a\n2, " b, c"\n', ["a", " b, c"]),
        ("id, text\n1,a\n2, b\n3,c\n", ["a", " b", "c"]),
        ('text\nYes, and no\n"a; b"\n', ["Yes, and no", "a; b"]),
        ("# Exported today\nSource: the web\ntext\na\n", ["a"]),
        ("Export\n\nreview_text\nthe\nplain\ntext\n", ["the", "plain", "text"]),
        ("story\nYes, and no\nSo,\nNo\n", ["Yes, and no", "So,", "No"]),
        ('id;story\n1;"A\n\nContent\nB"\n2;C\n', ["A\n\nContent\nB", "C"]),
    ],
    ids=range(8),
)
def test_tables_as_people_type_them(tmp_path, data, expected):
    assert read(write(tmp_path / "a.csv", data)).texts == expected


def test_parquet_is_not_taken_for_utf16(tmp_path):
    columns = {"raw": [("words " * 200).encode("utf-16-le")], "text": ["a"]}
    data = parquet(columns, compression="none", use_dictionary=False, write_statistics=False)
    assert read(write(tmp_path / "a.parquet", data)).texts == ["a"]


def test_prose_is_not_taken_for_an_archive(tmp_path):
    text = "Me va a gustar mucho".rjust(268)  # tar has "ustar" at offset 257
    assert text.index("ustar") == 257
    assert read(write(tmp_path / "a.txt", text)).texts == [text]


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        ("a\r\nb\r\n\r\nc\r\n", {"separator": r"\n\n"}, ["a\r\nb", "c\r\n"]),
        ("a\r\n\r\nb", {"separator": r"\n"}, ["a", "b"]),
        ("a\n\n\nb\n\n", {"separator": "\n\n", "keep_separator": True}, ["a\n\n", "\nb\n\n"]),
        ("a\rb\r\rc\r", {"separator": r"\n\n"}, ["a\rb", "c\r"]),
        ("a\r\r\nb\r\r\n\r\r\nc", {"separator": r"\n\n"}, ["a\r\r\nb", "c"]),
        ("a\0b\0c", {"separator": r"\0"}, ["a", "b", "c"]),
        ("a.*b.*\n", {"separator": ".*"}, ["a", "b"]),
        ('{"text": 1}\n{"text": 2}\n', {"plain_text": True}, ['{"text": 1}\n{"text": 2}\n']),
    ],
)
def test_separators(tmp_path, data, options, expected):
    assert read(write(tmp_path / "a.txt", data), **options).texts == expected


def test_a_new_format_is_a_module_and_a_row(tmp_path, monkeypatch):
    def read_lines(content, options):
        lines = enumerate(content.as_file())
        rows = ((n, line.decode().strip()[::-1], len(line)) for n, line in lines)
        return in_batches(rows, content.position, "line")

    monkeypatch.setitem(sys.modules, f"{formats.__name__}.mirror", SimpleNamespace(read=read_lines))
    monkeypatch.setitem(formats.FORMATS, "mirror", formats.InputFormat("mirror", (".rev",)))
    write(tmp_path / "a.rev.gz", gzip.compress(b"eno\nowt\n"))
    write(tmp_path / "b.rev", "eerht\n")
    write(tmp_path / "README.md", "About")
    assert read(tmp_path, range_bytes=2).texts == ["one", "two", "three"]
