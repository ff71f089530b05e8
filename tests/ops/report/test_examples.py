"""Examples of what curate removed or edited, from a dry run, `show --removed` and `report`."""

import shutil
from pathlib import Path

import pytest

import shardmill
from shardmill import ShardmillError
from tests.commands import refused, run, write_bare, write_jsonl, write_llmc
from tests.curating import dataset, removed, sentences
from tests.references import expected
from tests.servers import FileHandler, Server, serving

LONG, SHORT = sentences(4), [f"short {n}" for n in range(25)]


def marked(excerpt):
    return [excerpt.text[start:stop] for start, stop in excerpt.marks]


def shown_texts(path="data/out", reason="too short", **choice):
    return [each.text for each in shardmill.show(path, removed=reason, **choice)]


@pytest.fixture
def curated():
    urls = {"url": [f"https://a.org/{n}" for n in range(29)]}
    dataset("data/in", [*LONG, *SHORT], shard_size=300, columns=urls)
    shardmill.curate("data/in", "data/out", min_doc_tokens=20)


def test_every_way_gives_the_same_examples_with_their_matches_marked():
    first, item, span, before, after = sentences(5, lengths=(60, 60))
    train = [
        first,
        f"{first} extra",
        f"Look: {item[:200].rpartition(' ')[0].upper()}, it says.",
        f"{span}. {LONG[0]}",
        f"{before}.\n{span}.\n{after}",
        "tiny",
    ]
    dataset("in", train, shard_size=500)
    tests = write_jsonl(Path("test.jsonl"), [item[:200].rpartition(" ")[0]])
    stages = {"dedup": "near", "decontaminate": tests, "dedup_spans": 50, "min_doc_tokens": 9}
    dry = shardmill.curate("in", dry_run=True, **stages)
    data = shardmill.curate("in", "out", shuffle=True, **stages)
    assert (dry.documents, dry.tokens) == (len(data), data.num_tokens)
    assert (dry.removed, dry.edited) == (shardmill.info("out").removed, {"repeated spans": 1})

    (removals,) = shardmill.report("out", out="page.html").removals
    reported = [each for reason in removals.removed + removals.edited for each in reason.examples]
    shown = [shardmill.show("out", removed=each.reason)[0] for each in dry.examples]
    for examples in (dry.examples, reported, shown):
        assert [each.document for each in examples] == [5, 1, 2, 4]
        assert all(train[each.document][each.start :].startswith(each.text) for each in examples)
    _, near, quoting, edited = shown
    assert (marked(near), near.match.text, near.match.marks) == (["extra"], first, [])
    assert marked(quoting) == [quoting.match.text.upper()] and item.startswith(quoting.match.text)
    assert (marked(edited), marked(edited.match)) == ([f"{span}."], [span])
    assert edited.match.place == "in, train document 3"
    assert f"[-{span}.-]" in run("shardmill", "show", "out", "--removed", "Repeated-Spans").out


def test_an_example_has_the_measured_value_and_its_limit():
    dataset("in", LONG, columns={"quality": [0.25, 0.5, 0.75, 1.0]})
    printed = run("shardmill", "curate", "in", "--top", "quality:0.6", "--dry-run").out
    data = shardmill.curate("in", "out", top={"quality": 0.6})
    measure = f"not in the top, quality 0.25 (limit {min(data.columns()['quality'].to_pylist()):g})"
    assert measure in printed
    assert measure in run("shardmill", "show", "out", "--removed", "not in the top").out


def test_show_chooses_among_a_reasons_documents(curated):
    ended = run("shardmill", "show", "data/out", "--removed", "TOO SHORT")
    assert "data/in, train document 4\n  url: https://a.org/4\n\nshort 0\n" in ended.out
    assert "10 of the 25 documents" in ended.err
    assert shown_texts(doc="0:") == SHORT and shown_texts(doc=-1) == SHORT[-1:]
    assert (
        shown_texts(sample=3, seed=1)
        == shown_texts(sample=3, seed=1)
        != shown_texts(sample=3, seed=2)
    )
    assert "one of 'too short'" in refused("shardmill", "show", "data/out", "--removed", "long")
    assert "no removal" in refused("shardmill", "show", "data/in", "--removed", "too short")
    assert "has 25" in refused("shardmill", "show", "data/out", "--removed=too short", "--doc=25")


def test_a_source_may_gain_columns_and_move_with_the_dataset(curated):
    shardmill.score("data/in", {"size": lambda texts: list(map(len, texts))})
    shutil.move("data", "moved")
    dataset("data/in", [*LONG, *reversed(SHORT)], shard_size=300)  # another one, in its old place
    assert shown_texts("moved/out", doc="0:") == SHORT


@pytest.mark.parametrize("fault", ["has changed", "is gone", "is damaged", "is missing"])
def test_without_the_very_same_source_there_are_only_counts(curated, fault):
    listing = Path("data/out/removed.jsonl")
    if fault == "is damaged":
        listing.write_text(listing.read_text().replace('"document": 4,', '"document": 3,'))
    elif fault == "is missing":
        listing.unlink()
    else:
        shutil.rmtree("data/in")
    if fault == "has changed":
        dataset("data/in", [*LONG, *(text.upper() for text in SHORT)], shard_size=300)
    with pytest.raises(ShardmillError, match=f"the 25 documents .* {fault}"):
        shown_texts()
    (reason,) = shardmill.report("data/out", out="page.html").removals[0].removed
    assert (reason.documents, reason.examples) == (25, [])
    assert fault in Path("page.html").read_text()


def test_a_host_that_only_the_manifest_names_is_not_asked(tmp_path, monkeypatch):
    dataset("served/in", [*LONG, *SHORT])
    with serving(Server(tmp_path / "served"), FileHandler) as server:
        source = f"{server.url}/in"
        shardmill.curate(source, "out", min_doc_tokens=20)
        shutil.copytree("out", "served/out")
        assert shown_texts(f"{server.url}/out", doc="0:") == SHORT
        removals = shardmill.report([source, "out"], out="page.html").removals[1]
        assert len(removals.removed[0].examples) == 3

        monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it sent a request"))
        with pytest.raises(ShardmillError, match="is on another host"):
            shown_texts("out")


@pytest.mark.parametrize("side", ["before", "after"])
def test_another_programs_shards_give_examples_until_they_change(side):
    documents = ["a tail", "one", "A longer document, which will be kept by the rule.", "two"]
    tokens = expected("gpt2", documents)[1:]
    if side == "before":
        write, texts, flags = write_llmc, ["one", "two"], {}
    else:
        write, texts, flags = write_bare, ["a tail", "one", "two"], {"tokenizer": "gpt2"}
        tokens.append(50256)
    write(Path("in/a_train_000001.bin"), tokens[:4])
    write(Path("in/a_train_000002.bin"), tokens[4:])
    shardmill.curate("in", "out", min_doc_tokens=5, **flags)
    short = [line for line in removed("out") if line["reason"] == "too short"]
    assert shown_texts("out") == texts[-len(short) :] and len(short) >= 2
    write(Path("in/a_train_000002.bin"), tokens[:3:-1])
    with pytest.raises(ShardmillError, match="has changed"):
        shown_texts("out")


def test_show_gives_each_documents_columns():
    columns = {"url": ["a\x1b\nb", None, "c", "v"], "score": [0.5, 1.0, 2.0, 3.0]}
    dataset("in", ["one", "two", "three"], ["val"], shard_size=5, columns=columns)
    assert [each.columns["score"] for each in shardmill.show("in", doc="1:")] == [1.0, 2.0]
    assert shardmill.show("in", split="val")[0].columns == {"url": "v", "score": 3.0}
    assert run("shardmill", "show", "in").out.endswith("  url: a\\x1b\\nb\n  score: 0.5\n\none\n")
