"""Writes web archives for tests, by hand, so that they do not depend on the reader's library."""

import functools
import gzip
import random
import re
import uuid
import zlib
from pydoc_data.topics import topics

DATE = "2024-04-25T16:24:44Z"
SITES = ("docs.example.org", "blog.example.com", "learn.example.net", "wiki.example.org")
FRENCH = (
    "Le moulin se trouve au bord de la rivière, à quelques pas du village. Chaque matin, le "
    "meunier ouvre les vannes et regarde tourner la grande roue. Les enfants viennent après "
    "l'école pour voir comment le blé devient de la farine."
)


def record(kind, block, url=None, content_type="application/http; msgtype=response"):
    """Return one record of an archive."""
    record_id = uuid.uuid5(uuid.NAMESPACE_URL, f"{kind} {url} {zlib.crc32(block)}")
    lines = ["WARC/1.0", f"WARC-Type: {kind}", f"WARC-Date: {DATE}"]
    lines.append(f"WARC-Record-ID: <{record_id.urn}>")
    if url:
        lines.append(f"WARC-Target-URI: {url}")
    lines += [f"Content-Type: {content_type}", f"Content-Length: {len(block)}"]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + block + b"\r\n\r\n"


def response(body, url="https://example.org/", headers=("Content-Type: text/html",), status=200):
    """Return the record of an HTTP response."""
    head = "\r\n".join([f"HTTP/1.1 {status} Status", *headers]).encode()
    body = body.encode() if isinstance(body, str) else body
    return record("response", head + b"\r\n\r\n" + body, url)


def page(text):
    """Return a page whose main text is `text`, between a menu and a footer."""
    paragraphs = "".join(f"<p>{paragraph}</p>" for paragraph in text.split("\n\n"))
    return (
        "<!DOCTYPE html><html><head><title>A page</title><script>track();</script></head><body>"
        '<nav><a href="/">Home</a> <a href="/about">About us</a></nav>'
        f"<main><article>{paragraphs}</article></main>"
        "<footer>All rights reserved.</footer></body></html>"
    )


def write_records(path, records):
    """Write an archive. If its name ends in .gz, each record is a gzip member, as in a crawl."""
    if path.suffix.lower() == ".gz":
        records = [gzip.compress(data, 1, mtime=0) for data in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(records))
    return path


def write_warc(path, pages):
    """Write `pages`, a dict of HTML by URL. Page n, from 0, is record 2n + 3, after its request."""
    records = [record("warcinfo", b"software: tests\r\n", None, "application/warc-fields")]
    for url, html in pages.items():
        request = b"GET / HTTP/1.1\r\n\r\n"
        records.append(record("request", request, url, "application/http; msgtype=request"))
        records.append(response(html, url))
    return write_records(path, records)


def write_wet(path, texts):
    """Write `texts`, a dict of plain text by URL."""
    records = [record("conversion", it.encode(), url, "text/plain") for url, it in texts.items()]
    return write_records(path, records)


def prose(rng, paragraphs=4):
    """Return English paragraphs of four sentences, drawn from Python's own documentation."""
    drawn = rng.sample(_sentences(), 4 * paragraphs)
    return "\n\n".join(" ".join(drawn[at : at + 4]) for at in range(0, len(drawn), 4))


def crawl(path, articles=60, seed=0):
    """Write a small crawl, in which a URL's path says what kind of page it is.

    For every ten pages under /article/, there is a /copy/ of one, a /near-copy/ of another, two
    under /quoting/ that end in the same long passage, and junk: /spam/, /prices/, /stub/ and a page
    with only a /menu/. One page is /french/.
    """
    rng = random.Random(seed)
    texts = {f"article/{n}": prose(rng, rng.randint(3, 8)) for n in range(articles)}
    passage = prose(rng, 2)
    for n in range(0, articles - 1, 10):
        texts[f"copy/{n}"] = texts[f"article/{n}"]
        texts[f"near-copy/{n}"] = texts[f"article/{n + 1}"] + " This page was updated today."
        texts[f"quoting/{n}"] = f"{prose(rng)}\n\n{passage}"
        texts[f"quoting/{n + 1}"] = f"{prose(rng)}\n\n{passage}"
        texts[f"spam/{n}"] = "\n\n".join([f"Buy cheap watches now, best offer {n}!"] * 30)
        texts[f"prices/{n}"] = "\n\n".join(f"#{rng.randrange(9999)} ${k}.99" for k in range(40))
        texts[f"stub/{n}"] = f"Page {n} is under construction."
        texts[f"menu/{n}"] = ""
    texts["french/0"] = FRENCH
    pages = {f"https://{rng.choice(SITES)}/{name}": page(text) for name, text in texts.items()}
    return write_warc(path, pages)


@functools.cache
def _sentences():
    """Return the sentences that have only words and commas, and so no code or markup."""
    text = " ".join(" ".join(topics.values()).replace('"', "").split())
    plain = re.compile(r"[A-Z][a-z]*(,? [A-Za-z-]+){7,30}\.")
    return sorted(set(filter(plain.fullmatch, re.split(r"(?<=\.) ", text))))
