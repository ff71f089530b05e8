"""The report's facts and its page, and a `Dataset` in a notebook."""

import json
import math
import random
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import shardmill
from tests.commands import refused, run, write_bare, write_llmc
from tests.curating import dataset, sentences
from tests.datasets import FIXTURES, make_dataset
from tests.references import expected, prose
from tests.servers import FileHandler, Server, serving

MARKUP = """</style></title><script>alert(1)</script><a href="https://x.org">'{{ 7 * 7 }}<!--"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def counts_of(found, dataset=0):
    return {level.label: level.documents[dataset] for level in found.levels}


def test_the_figures_are_those_of_the_columns_and_the_samples_lie_in_their_levels():
    rng, texts = random.Random(0), sentences(200)
    hosts = ["https://me:pw@WWW.a.org:8/x", "http://a.org?b", "b.org/c", None]
    columns = {
        "url": hosts * 50,
        "lang": rng.choices(["en", "de"], k=200),
        "score": [math.nan, None, *(rng.gauss(0, 1) for _ in range(198))],
        "label": [n % 3 for n in range(200)],
    }
    dataset("a", texts[:180], texts[180:], shard_size=5000, columns=columns)
    dataset("b", texts[:50], columns={"lang": ["fr"] * 50})
    facts = shardmill.report(["a", shardmill.open("b")], out="page.html")
    assert facts.datasets == [shardmill.info("a"), shardmill.info("b")]
    assert counts_of(facts.domains) == {"a.org": 100, "b.org": 50, "no value": 50}
    assert counts_of(facts.languages) == {"fr": 0, **Counter(columns["lang"])}
    assert counts_of(facts.languages, 1)["fr"] == 50

    _, score, label = facts.columns
    assert counts_of(label) == {"0": 67, "1": 67, "2": 66}
    known = np.sort(columns["score"][2:])
    edges = [-math.inf, *(float(each.start) for each in score.bins[1:]), math.inf]
    assert [each.documents[0] for each in score.bins] == np.histogram(known, edges)[0].tolist()
    assert score.percentiles[0]["p50"] == known[98] and score.counted == [200, 0]
    assert list(counts_of(score).values()) == [20, 40, 79, 40, 19, 2]
    for level in score.levels[:-1]:
        low, high = map(float, level.label.split(" to "))
        for sample in level.samples[0]:
            split, _, number = sample.place.split()[-3:]
            row = int(number) + (180 if split == "val" else 0)
            assert texts[row].startswith(sample.text)
            assert low - 1e-3 <= columns["score"][row] <= high + 1e-3

    page = Path("page.html").read_bytes()
    printed = run("shardmill", "report", "a", "b", "--out", "page.html", "--json").out
    assert json.loads(printed) == facts and Path(facts).read_bytes() == page


def test_a_large_dataset_is_sampled_and_the_page_says_so(monkeypatch):
    monkeypatch.setattr("shardmill.ops.report.sample._MOST_DOCUMENTS", 500)
    monkeypatch.setattr("shardmill.ops.report.sections._DOCUMENTS_IDENTIFIED", 40)
    german = "Der schnelle braune Fuchs springt über den faulen Hund und läuft in den Wald."
    numbers = {"n": list(range(20_000))}
    make_dataset("a", [list(german.encode())] * 20_000, shard_size=10**6, columns=numbers)
    facts = shardmill.report("a", out="page.html")
    assert (counts_of(facts.languages), facts.datasets[0].documents) == ({"de": 40}, 20_000)
    assert abs(facts.columns[0].percentiles[0]["p50"] - 10_000) < 1500
    for level in facts.columns[0].levels:
        assert all(each.place.endswith(f" {each.columns['n']}") for each in level.samples[0])
    text = Page(Path("page.html").read_text()).text
    assert "sample of 40 documents" in text and "sample of 500 documents" in text


def test_whatever_the_data_holds_stays_text():
    texts = [MARKUP, "a\x00\x1b[2J\u202eb", "w" * 1_000_000, f"{MARKUP} and more", MARKUP]
    columns = {
        MARKUP: [MARKUP, "w" * 1_000_000, "", "\u202e", None],
        "url": ["javascript:alert(1)", f"https://{MARKUP}", "", "//", "http://[::1]:8"],
        "lang": [MARKUP] * 5,
        "list": [[MARKUP]] * 5,
    }
    source = str(dataset("<img src=x>\udcff", texts, shard_size=2_000_000, columns=columns))
    shardmill.curate(source, "out", dedup="exact", max_doc_tokens=100)
    html = Path(shardmill.report([source, "out"], out="page.html")).read_text()
    page, notebook = Page(html), Page(shardmill.open(source)._repr_html_())
    assert page.tags["style"] == page.tags["title"] == 1 and len(html) < 200_000
    assert ("http-equiv", "Content-Security-Policy") in page.attributes
    for each in (page, notebook):
        assert not each.tags.keys() & {"script", "img", "link", "iframe"}
        assert all(value[0] == "#" for name, value in each.attributes if name in ("href", "src"))
        assert MARKUP in each.text and "a\\x00\\x1b[2J\\u202eb" in each.text
        assert "\u202e" not in each.text and "w" * 1001 not in each.text


@pytest.mark.parametrize(
    "values",
    [
        [1e308, -1e308, math.inf, *range(20)],
        [5e-324 * n for n in range(23)],
        [2**62 + n for n in range(23)],
        [0.1 + n * 1e-17 for n in range(23)],
        [None] * 23,
    ],
)
def test_any_numbers_are_all_counted(values):
    dataset("a", ["a"] * 23, columns={"x": values, "lang": ["en"] * 23})
    (column,) = shardmill.report("a", out="page.html").columns
    assert sum(counts_of(column).values()) == 23
    json.dumps(column, allow_nan=False)


def test_other_kinds_of_shards_get_what_can_be_shown(tmp_path):
    write_llmc(Path("llmc/a_train.bin"), expected("gpt2", prose(30))[3:])
    write_bare(Path("unknown.bin"), [7, 8, 9, 60_000] * 50)
    with serving(Server(tmp_path), FileHandler) as server:
        old = [FIXTURES / "v1/dataset" / name for name in ("chat", "text")]
        paths = [f"{server.url}/llmc/a_train.bin", "unknown.bin", *old]
        facts = shardmill.report(paths, out="new/page.html")
        assert facts.datasets == [shardmill.info(path) for path in paths]
    assert [count > 0 for count in facts.languages.counted] == [True, False, True, True]
    assert facts.lengths.levels[0].samples[1] == [] and "unknown.bin" in facts.notes[0]
    assert facts.notes[0] in Page(Path("new/page.html").read_text()).text
    samples = [each.text for level in facts.lengths.levels for each in level.samples[0]]
    assert samples and all(any(text.startswith(s) for text in prose(30)) for s in samples)


def test_the_page_gives_the_condition_that_removed_documents():
    dataset("in", ["one", "two"], columns={"tag": ["<b>", "c"]})
    shardmill.curate("in", "out", where='tag != "<b>"')
    page = Page(Path(shardmill.report("out", out="page.html")).read_text())
    assert 'The condition was tag != "<b>".' in page.text


def test_only_an_earlier_report_is_replaced():
    dataset("a", ["one"], columns={"lang": ["en"]})
    Path("mine.html").write_text("<!doctype html>\n<p>mine")
    for taken in ("mine.html", "a", "a/manifest.json"):
        assert "is not a report" in refused("shardmill", "report", "a", "--out", taken)
    assert Path("mine.html").read_text().endswith("mine")
    for _ in range(2):
        assert "page.html" in run("shardmill", "report", "a", "--out", "page.html").out


def test_a_notebook_shows_the_first_documents_and_their_columns():
    texts = [f"text {n}" for n in range(9)]
    data = shardmill.open(dataset("a", texts, columns={"url": [f"u{n}" for n in range(9)]}))
    shardmill.score(data, {"twice": lambda texts: [text * 2 for text in texts]})
    assert repr(data) == "<Dataset a, train: 9 documents, 63 tokens of bytes257 (257 ids)>"
    assert Page(data._repr_html_()).tags["tr"] == 6
    assert Page(data[7:]._repr_html_()).text.endswith("1text 8u8text 8text 8")
    assert "0 documents" in data[:0]._repr_html_()


def test_a_notebook_reads_only_the_start_of_shards_with_no_index(monkeypatch):
    data = shardmill.open(write_llmc(Path("a.bin"), expected("gpt2", ["Hi $1"]) * 500_000))
    sizes, read = [], type(data.tokens).read

    def counted(self, start, stop):
        sizes.append(stop - start)
        return read(self, start, stop)

    monkeypatch.setattr(type(data.tokens), "read", counted)
    assert "4Hi $1" in Page(data._repr_html_()).text and sum(sizes) < 100_000
