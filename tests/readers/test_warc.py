"""Web archives: their pages' text, the count of every record, and damage."""

import codecs
import gzip
import json
import random
import sys
import zlib

import brotli
import pytest
import zstandard

import shardmill
from shardmill.errors import ShardmillError
from tests.crawls import (
    DATE,
    FRENCH,
    crawl,
    page,
    prose,
    record,
    response,
    write_records,
    write_warc,
    write_wet,
)
from tests.readers.reading import TEXTS, read, write

HTML = "Content-Type: text/html"
RUSSIAN = "Мельница стоит на берегу реки, и каждое утро мельник открывает шлюзы."
PAGES = {
    "https://a.example/1": page("One.\n\nTwo &amp; three."),
    "https://b.example/": page(FRENCH),
}
MAIN_TEXTS = ["One.\n\nTwo & three.", FRENCH]
BODY = page(FRENCH).encode()


def chunked(body):
    parts = [body[at : at + 100] for at in range(0, len(body), 100)]
    return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])


@pytest.fixture
def read_records(tmp_path):
    return lambda *records, **options: read(write_records(tmp_path / "a.warc", records), **options)


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz", "A.WARC.GZ", "a.txt", "part-0", "a.gz"])
def test_a_warc_gives_main_texts_and_their_records_numbers(tmp_path, name):
    result = read(write_warc(tmp_path / name, PAGES).parent, range_bytes=100, encoding="cp1252")
    assert (result.texts, result.rows, result.skipped) == (MAIN_TEXTS, [3, 5], {})


@pytest.mark.parametrize("name", ["a.wet", "a.warc.wet.gz"])
def test_a_wet_gives_its_texts_unaltered(tmp_path, name):
    texts = [*TEXTS, "\ufeff<p>Not\0markup</p>", response(BODY).decode()]
    path = write_wet(tmp_path / name, {f"https://a.example/{n}": it for n, it in enumerate(texts)})
    assert read(path).texts == texts


@pytest.mark.parametrize(
    ("stored", "url"),
    [
        ("<https://a.example/x?q=1>", "https://a.example/x?q=1"),
        ("https://name:p@ss@a.example/@me", "https://a.example/@me"),
    ],
)
def test_fields(read_records, stored, url):
    [text] = read_records(response(page("Hi."), stored), template="{url} {date} {text} {id}").texts
    assert text.startswith(f"{url} {DATE} Hi. <urn:uuid:")


@pytest.mark.parametrize(
    ("text", "encoding", "label", "start"),
    [
        (RUSSIAN, "koi8-r", '; Charset="KOI8-R"', b'<meta charset="windows-1251">'),
        ("Ёж", "koi8-r", "; charset=nonsense", b'<meta charset="koi8-r">'),
        (RUSSIAN, "cp1251", "", b""),
        (RUSSIAN, "utf-16-be", "; charset=utf-8", codecs.BOM_UTF16_BE),
        (RUSSIAN, "utf-8", "; charset=koi8-r", codecs.BOM_UTF8),
        (FRENCH, "utf-8", "; charset=iso-8859-1", b""),
        ("“Café”", "cp1252", "; charset=iso-8859-1", b""),
        ("日本語", "iso-2022-jp", "; charset=iso-2022-jp", b""),
    ],
)
def test_charsets(read_records, text, encoding, label, start):
    body = start + page(text).encode(encoding)
    assert read_records(response(body, headers=[HTML + label])).texts == [text]


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (chunked(BODY), ["Transfer-Encoding: chunked"]),
        (chunked(gzip.compress(BODY)), ["transfer-encoding: Chunked", "content-encoding: GZIP"]),
        (brotli.compress(BODY), ["Content-Encoding: br"]),
        (zlib.compress(BODY), ["Content-Encoding: deflate"]),
        (zstandard.compress(BODY), ["Content-Encoding: zstd"]),
        (BODY, ["X-Crawler-Transfer-Encoding: chunked", "X-Crawler-Content-Encoding: gzip"]),
        (BODY, ["Transfer-Encoding: chunked", "Content-Encoding: gzip, br"]),
        (BODY, ["Content-Encoding: UTF-8"]),
    ],
    ids=["chunked", "both", "br", "deflate", "zstd", "renamed", "already decoded", "unknown"],
)
def test_codings_of_a_body(read_records, body, headers):
    assert read_records(response(body, headers=[HTML, *headers])).texts == [FRENCH]


def test_other_forms_of_a_page(read_records):
    xhtml = '<?xml version="1.0"?><html><head><script src="a"/></head><body><p>XHTML</p></body>'
    result = read_records(
        response(xhtml, headers=["Content-Type: application/xhtml+xml"]),
        response(" <b>Plain</b>\r\n", headers=["Content-Type: Text/Plain"]),
        response(page("No type"), headers=[]),
        record("resource", page("Resource").encode(), "file:///a.html", "text/html"),
        record("response", b"HTTP/1.0 200 OK\nContent-Type: text/html\n\n<p>Bare line feeds"),
        response("<div>" * 400 + "Deep"),
        response("<p><font size=2>Old" * 900),
    )
    expected = ["XHTML", " <b>Plain</b>\r\n", "No type", "Resource", "Bare line feeds", "Deep"]
    assert result.texts == [*expected, "\n\n".join(["Old"] * 900)]


def test_every_page_without_text_is_counted_and_stops_nothing(read_records):
    huge = b" " * 16_000_001
    skipped = {
        "HTTP status not 200": [response(BODY, status=404), response(BODY, status=301)],
        "not HTML or text": [
            response(b"{}", headers=["Content-Type: application/json"]),
            response(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"),
            record("response", b"a.example. 60 IN A 192.0.2.1", "dns:a.example", "text/dns"),
        ],
        "no main text": [response(page("")), response(""), response("<frameset></frameset>")],
        "revisit": [record("revisit", b"")],
        "other kind of record": [record("continuation", b"more")],
        "robots.txt": [response("Disallow: /", "https://a.example/robots.txt", [])],
        "broken HTTP response": [
            response(chunked(BODY)[:150], headers=[HTML, "Transfer-Encoding: chunked"])
        ],
        "page too large": [
            response(huge),
            response(gzip.compress(huge, 1), headers=[HTML, "Content-Encoding: gzip"]),
        ],
        "page too complex": [
            response("<div>x" * 50_000),
            response("<br>" * 500_001),
            response("".join(f"<p><font size={n}>x" for n in range(1000))),
        ],
    }
    not_rows = [
        record("metadata", b"fetchTimeMs: 5", "https://a.example/", "application/warc-fields"),
        record("resource", b"A log", "<metadata://gnu.org/software/wget/wget.log>", "text/plain"),
    ]
    records = [it for group in skipped.values() for it in group] + not_rows
    result = read_records(*records, response(BODY))
    assert result.skipped == {reason: len(group) for reason, group in skipped.items()}
    assert (result.texts, result.rows) == ([FRENCH], [len(records) + 1])


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_file_cut_anywhere_in_a_record_names_that_record(tmp_path, compress):
    first, second = compress(response("<p>First")), compress(response("<p>Second"))
    # The last four bytes come after the page: blank lines, or the end of gzip's trailer.
    for length in range(1, len(second) - (4 if compress is bytes else 12)):
        result = read(write(tmp_path / "a.warc", first + second[:length]), on_error="skip")
        assert (result.texts, result.skipped) == (["First"], {"damaged file": 1}), length
        assert result.problems[0][0] == 2


@pytest.mark.parametrize("damage", [b"junk\r\n", b"\0" * 500, response(b" " * 16_000_001)[:900]])
def test_damage_far_into_a_file_stops_the_job(read_records, damage):
    records = [response(page(prose(random.Random(n)))) for n in range(100)]
    with pytest.raises(ShardmillError, match=r"a.warc, record 101: .* use --on-error skip"):
        read_records(*records, damage, response(BODY))


def test_a_failed_download_is_not_an_archive(tmp_path):
    with pytest.raises(ShardmillError, match=r"a.warc.gz, record 1: the web archive is damaged"):
        read(write(tmp_path / "a.warc.gz", "<Error>Please slow down</Error>"))


@pytest.mark.parametrize("name", ["a.warc.wat.gz", "a.wat", "part-0"])
def test_a_wat_file_is_passed_over_in_a_folder_and_refused_by_itself(tmp_path, name):
    about = json.dumps({"Container": {}, "Envelope": {}}).encode()
    records = [record("warcinfo", b"a: b\r\n"), record("metadata", about, "a", "application/json")]
    wat = write_records(tmp_path / name, records)
    write_warc(tmp_path / "a.warc.gz", PAGES)
    assert read(tmp_path).texts == MAIN_TEXTS
    with pytest.raises(ShardmillError, match="is a WAT file"):
        read(wat)


@pytest.mark.parametrize("name", ["warc/a.warc.wet.gz", "wet/a.warc.wet.gz", "wet/a.wet"])
def test_the_warc_and_wet_of_one_crawl_are_not_both_read(tmp_path, name):
    files = [write_warc(tmp_path / "warc/a.warc.gz", PAGES), write_wet(tmp_path / name, PAGES)]
    for sources in ([tmp_path], files):
        with pytest.raises(ShardmillError, match="may hold the same"):
            read(*sources)


def test_without_the_extra_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "shardmill.readers.formats.warc", raising=False)
    monkeypatch.setitem(sys.modules, "fastwarc.warc", None)
    with pytest.raises(ShardmillError, match=r"pip install '\.\[web\]'"):
        shardmill.prepare(write_warc(tmp_path / "a.warc", PAGES), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_prep_chooses_by_url_and_search_gives_the_record(tmp_path, inline_workers):
    where = '"/french/" in url and date > "2024-01-01"'
    path = crawl(tmp_path / "a.warc.gz", articles=10)
    data = shardmill.prepare(path, tmp_path / "out", where=where, val_fraction=0)
    assert (len(data), data.text(0)) == (1, FRENCH)
    assert [hit.record for hit in shardmill.search(tmp_path / "out", "meunier")] == [39]
