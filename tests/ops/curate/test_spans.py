"""Cutting repeated spans, against a brute-force statement of it."""

import itertools
import random
import re
import shutil
from pathlib import Path

import pytest

import shardmill
from shardmill.jobs import journal
from tests.commands import attempt, contents, manifest, refused, run
from tests.curating import dataset, lines, removed, sentences, texts, words
from tests.datasets import byte_tokenizer, make_dataset

CURATE = ["shardmill", "curate", "in", "--out", "out", "--dedup-spans"]
GAPS = [" "] * 8 + ["  ", "\n", "\n\n", "\t", "\r\n", "\x1c", "\x85", "\u00a0", "\u2003", "\u3000"]
HAN = "[\u4e00-\u9fff]"


def split(text):
    """A run with over four Han characters is split at each, and three of them are two words."""
    for run_ in text.split():
        if len(re.findall(HAN, run_)) <= 4:
            yield run_, 3
        else:
            parts = filter(None, re.split(f"({HAN})", run_))
            yield from ((part, 2 if re.match(HAN, part) else 3) for part in parts)


def brute_force(documents, size):
    """Yield what is left of each document, and where its repeated runs first occurred."""
    first = {}
    for number, text in enumerate(documents):
        found, cut, matches = list(split(text)), set(), set()
        for start in range(len(found)):
            totals = itertools.accumulate(weight for _, weight in found[start : start + 2 * size])
            stop = next((n for n, total in enumerate(totals, start + 1) if total >= 3 * size), 0)
            if stop:
                earlier = first.setdefault(tuple(found[start:stop]), (number, stop))
                if earlier <= (number, start):
                    cut.update(range(start, stop))
                    matches.add(earlier[0])
        yield [word for at, (word, _) in enumerate(found) if at not in cut], matches


def patchwork(seed, size, count=60, han=False):
    """Documents made of new words, of parts of earlier ones, and of phrases said many times."""
    rng, said, documents = random.Random(seed), [], []
    for _ in range(count):
        own = []
        for _ in range(rng.randrange(5)):
            length = rng.choice([1, size - 1, size, size + 1, rng.randrange(4 * size)])
            source = rng.choice([*said, own])
            start = rng.randrange(len(source) + 1)
            phrase = words(rng, rng.randint(1, size + 5))
            rare = ["a", "A", "a.", "é", "😀", "東京", "x東y", "\0", "\u200b"]
            if han:
                rare = ["".join(rng.choices("東京日本首都人口。x", k=n)) for n in (3, 6, 12, 40)]
            new = [words(rng, length), rng.choices(rare, k=length), phrase * rng.randint(2, 6)]
            own += rng.choice([*new, source, source[start : start + length], source[:length]])
        said.append(own[: 8 * size])
        documents.append("".join(rng.choice(GAPS) + word for word in own)[rng.randrange(2) :])
    return documents


def edited(folder="out"):
    return lines(Path(folder, "edited.jsonl"))


def assert_accounted_for(folder="out"):
    counts = manifest(Path(folder))["counts"]
    gone = sum(counts["removed_tokens"].values()) + sum(counts["cut_tokens"].values())
    assert counts["source_tokens"] == counts["tokens"] + gone
    assert counts["edited"] == {"repeated spans": len(edited(folder))}
    assert counts["cut_tokens"]["repeated spans"] == sum(e["cut_tokens"] for e in edited(folder))


@pytest.mark.parametrize(
    ("seed", "size"),
    [
        *enumerate([1, 2, 3, 7, 8, 21, 50, 50]),
        *(pytest.param(seed, seed % 60 + 1, marks=pytest.mark.soak) for seed in range(8, 128)),
    ],
)
def test_it_equals_brute_force(seed, size, monkeypatch):
    if seed % 2:  # so that documents are hashed in pieces, and rows arrive in many chunks
        monkeypatch.setattr("shardmill.ops.curate.matching.windows._PIECE", 97)
        monkeypatch.setattr("shardmill.jobs.passes.exchange.SPILL_BYTES", 5000)
    han = seed % 3 == 0
    documents = patchwork(seed, size, han=han)
    val = [f"{text} held out" for text in documents[:3]]
    marked = [f"{text} {number}" if number % 2 else text for number, text in enumerate(documents)]
    train = [*marked[3:], max(marked[3:], key=len)]  # with a copy, so that every seed removes one
    dataset("in", train, val)
    shardmill.curate("in", "out", dedup_spans=size)

    assert texts("out", "val") == val
    gone = {line["document"]: line for line in removed("out")}
    changed = {line["document"]: line for line in edited()} | gone
    kept = iter(texts("out"))
    for number, (left, matches) in enumerate(list(brute_force(val + train, size))[3:]):
        assert (number in changed) == bool(matches)
        if not matches:
            assert next(kept) == train[number]
            continue
        match = changed[number]["match"]
        assert match["document"] + 3 * (match["split"] == "train") in matches
        if not han:
            assert (number in gone) == (len(left) < min(size, 20))
            assert number in gone or next(kept).split() == left
        elif number not in gone:
            assert "".join(next(kept).split()) == "".join(left)
    assert next(kept, None) is None and gone and edited()
    assert_accounted_for()


def test_fifty_words_are_cut_wherever_they_lie_and_49_are_not():
    rng = random.Random(0)
    first = [f"w{number}" for number in range(120)]
    own = [[f"own{n}.{word}" for word in words(rng, 30)] for n in range(142)]
    cases = list(zip(own, itertools.product(range(71), (49, 50)), strict=True))
    train = [[*o[: at % 31], *first[at : at + n], *o[at % 31 :]] for o, (at, n) in cases]
    dataset("in", [" ".join(each) for each in (first, *train)])
    run(*CURATE)
    left = [o if n == 50 else whole for whole, (o, (_, n)) in zip(train, cases, strict=True)]
    assert texts("out") == [" ".join(each) for each in (first, *left)]


def test_text_that_overlaps_itself_keeps_its_first_copy():
    short, long = (" ".join(words(random.Random(n), n)) + " " for n in (30, 60))
    dataset("in", ["a " * 500, "b " * 99, long * 3, short * 9])
    run(*CURATE)
    assert texts("out") == [("a " * 50)[:-1], "b " * 99, long[:-1], (short * 2)[:-1]]


def test_the_white_space_at_a_cut():
    cases = {
        " a  b\t1 2  c \n": " a  b  c \n",
        "d e\n\n1\n2 f": "d e\n\nf",
        "g\n  1 2\n    h": "g\n    h",
        "\n1 2\n\ni j ": "i j ",
        " k l\n1 2 1 2\n": " k l",
        "m 1 2 \n 1 2 n": "m n",
        "op東京日本首都qr": "op qr",
    }
    dataset("in", ["1 2", "東京日本首都", *cases])
    run(*CURATE, 2)
    assert texts("out")[2:] == list(cases.values())


def test_a_page_without_spaces_is_cut_by_its_characters():
    rng = random.Random(0)
    page, own, other = ("".join(chr(0x4E00 + rng.randrange(999)) for _ in range(99)) for _ in "abc")
    dataset("in", [page, page, own + page[9:84], other + page[9:83]])
    run(*CURATE)
    assert texts("out") == [page, own, other + page[9:83]]


def test_only_a_document_that_was_cut_goes_for_being_short():
    page, own = " ".join(sentences(40)), [" ".join(words(random.Random(n), n)) for n in (19, 20)]
    dataset("in", [page, "short", f"{own[0]} {page}", f"{page} {own[1]}"])
    summary = run(*CURATE).out
    assert texts("out") == [page, "short", own[1]]
    assert "removed 1 mostly repeated" in summary and "edited 1 for repeated spans" in summary


def test_documents_that_cannot_be_edited_stay_but_count_as_earlier_text():
    one, two, own = sentences(3, lengths=(60, 60))
    tokenizer = byte_tokenizer()
    chats = [tokenizer.encode(one)] * 2
    make_dataset("chat", chats, tokenizer=tokenizer, masks=[[1] * len(each) for each in chats])
    broken = [*tokenizer.encode(f"{two} "), tokenizer.encode("é")[0]]
    make_dataset(
        "in", [broken, broken, tokenizer.encode(f"{one} {own} {two}")], tokenizer=tokenizer
    )
    summary = run("shardmill", "curate", "chat", "in", "--out", "out", "--dedup-spans").out
    assert "left repeated spans in 2 documents with a loss mask" in summary
    dataset("plain", [one, f"{one} {own}", two])
    shardmill.curate(["plain", "chat"], "mixed", dedup_spans=True)
    assert texts("out") == [one, one, f"{two} \ufffd", f"{two} \ufffd", own]
    assert texts("mixed") == [one, own, two, one, one]
    assert_accounted_for()


def test_what_is_left_is_held_to_the_lengths_and_is_no_copy():
    page, own, held_out, short = *sentences(3, lengths=(60, 60)), "a " * 20
    own, held_out = own[:199].strip(), held_out[:199].strip()
    ends = [own, held_out, short]
    dataset("in", [page, own, *(f"{page} {end}" for end in ends)], [held_out])
    run(*CURATE, "--dedup", "exact", "--min-doc-tokens", 100)
    assert texts("out") == [page, own]
    reasons = [line["reason"] for line in removed("out")]
    assert reasons == ["exact duplicate", "exact duplicate", "too short"]
    assert_accounted_for()


def test_origins_and_columns_follow_in_any_vocabulary_and_order(fitted):
    documents = patchwork(0, 12)
    rows = [{"text": f"{text} {number}"} for number, text in enumerate(documents)]
    train = [row["text"] for row in rows]
    dataset("in", train, columns={"number": list(range(len(train)))})
    shardmill.retokenize("in", "other", fitted)
    plain = shardmill.curate("in", "out", dedup_spans=12)
    shuffled = shardmill.curate("other", "shuffled", dedup_spans=12, shuffle=True)

    def described(data):
        numbers = data.columns()["number"].to_pylist()
        return {number: (data.text(at), data.origin(at)) for at, number in enumerate(numbers)}

    assert described(plain) == described(shuffled)
    source, tokenizer = shardmill.open("in"), shardmill.load_tokenizer(fitted)
    assert all(origin == source.origin(n) for n, (_, origin) in described(plain).items())
    for at, ids in enumerate(shuffled):
        assert ids[1:].tolist() == tokenizer.encode(shuffled.text(at)).tolist()
    matches = [[e["match"]["document"] for e in edited(name)] for name in ("out", "shuffled")]
    assert matches[0] == matches[1] != []
    assert_accounted_for("shuffled")


def test_a_dry_run_shows_the_repeated_text_in_both_documents():
    before, page, own = sentences(3, lengths=(70, 70))
    dataset("in", [f"{before} {page}", f"é {page}", f"{own} {page}"])
    dry = run(*CURATE, "--dry-run").out
    assert "edited 1 for repeated spans" in dry and not Path("out").exists()
    assert re.search(f"goes .*document 1: 'é {page[:40]}.*\n  matches .*0: .* {page[:40]}", dry)


def test_stopped_again_and_again_it_gives_the_same_bytes(monkeypatch):
    documents = patchwork(1, 50, count=40)
    dataset("in", documents[2:], documents[:2])
    command = [*CURATE, "--shuffle"]
    run(*command)
    result, real, records = contents(Path("out")), journal.Journal.add, itertools.count(1)
    shutil.rmtree("out")

    def add(self, record):
        real(self, record)
        if isinstance(record, journal.PassResult) and next(records) % 5 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(journal.Journal, "add", add)
    assert attempt(*command).status == 130
    assert "--dedup-spans was 50, not 49" in refused(*CURATE, 49, "--shuffle")
    assert sum(attempt(*command).status == 130 for _ in range(30)) > 3
    assert contents(Path("out")) == result


def test_the_flag_takes_a_number_or_none():
    dataset("in", [""])
    assert "--dedup-spans [WORDS]" in run("shardmill", "curate", "--help").out
    assert "--dedup-spans: '0' is not a count" in refused(*CURATE, 0)
    for value, stored in [(True, 50), (1, 1), (False, None)]:
        shardmill.curate("in", "out", dedup_spans=value, overwrite=True)
        assert manifest(Path("out"))["settings"].get("dedup_spans") == stored
