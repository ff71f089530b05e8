"""`--rules` gives datatrove's verdicts and texts, and accounts for what it edits."""

import random
import re
from pathlib import Path

import pytest

import shardmill
from benchmarks.rules_peer import REASONS, filters, verdict
from shardmill.ops.curate.web.measures import judge
from shardmill.ops.curate.web.pages import Pages
from shardmill.ops.curate.web.rules import EDITS, GROUPS, RULES
from shardmill.ops.curate.workspace import Texts
from shardmill.tokenizer.definition import from_ranks
from tests.commands import ROOT, contents, manifest, refused, run, stream, write_jsonl
from tests.curating import dataset, lines, removed, texts, words
from tests.datasets import byte_tokenizer, make_dataset

CURATE = ["shardmill", "curate", "in", "--out", "out"]

# "¦" marks where spaCy 3.8 cuts each of these.
CUT_BY_SPACY = """
    word word¦, end¦. (¦“¦so¦”¦)¦! ¿¦Qué¦? wait¦... ...¦and so¦…¦on a¦..¦b well¦……
    do¦n't Ca¦n’t I¦'m do¦nt can¦not gon¦na well its DON'T John¦'s dogs¦' 'em (¦'em¦) O'Neil
    Mr. (¦Dr. e.g.¦, U.S. USA¦. J. etc¦. Smith¦/¦Mr. a. Ph.D. one¦.¦Two one.two 3.14 1,000 a¦,¦b
    well¦-¦known x¦-¦don't 3¦-¦4 3¦-¦D B-52 yes¦--¦no yes¦—¦no -5 +5 +¦x 2¦*¦3 a¦=¦b
    and/or his¦/¦her 1/2
    $¦5 US$¦5 5¦€ 50¦% 10¦km 5¦km/h 5th 5¦pm 13pm 20¦°¦C¦. 18¦+ #¦tag @name _¦_¦init¦_¦_ C++
    https://example.org/a-b?c=d¦. (¦my-site.example.org/x-y¦) me@my-site.example.org
    my¦-¦site¦.¦Example example.org:8080/a-b file:///a¦-¦b
    :) fine¦:) (¦see¦): ©¦2020 ok¦😀¦ok Привет¦, 東京¦。 naïve¦-¦café
"""


def as_batch(text):
    return Texts.join([text.encode()])


def test_words_are_cut_as_spacy_cuts_them():
    text = CUT_BY_SPACY.replace("¦", "")
    begins = Pages(as_batch(text)).begins
    marked = "".join(f"¦{char}" if begins[at] else char for at, char in enumerate(text))
    assert re.sub(r"\s¦", " ", marked).split() == CUT_BY_SPACY.split()


def sentence(rng):
    return " ".join([*words(rng, 4), "and", *words(rng, 4), "the", *words(rng, 4)]) + "."


def article(seed, count=8):
    rng = random.Random(seed)
    return "\n".join(sentence(rng) for _ in range(count))


def with_boilerplate(text):
    notice = "Our site uses cookies."
    return "\n".join(["Main menu", text.replace(".", ".[1]", 1), notice, "  "])


def odd_page(rng):
    """A page of several faults. Its words stand apart, so that `str.split` finds spaCy's."""
    odd = [
        "...",
        "…",
        "#",
        "-",
        "•",
        "12",
        "[ 3 ]",
        ",",
        "a",
        "é",
        "東京",
        "x" * 90,
        "!",
        "the",
        "of",
    ]
    phrases = ["Lorem Ipsum", "JavaScript", "{", "Terms of Use", "use of cookies", "y" * 1001]
    breaks = ["\n"] * 12 + ["\n\n", "\n\n\n", "\r\n", "\r", " \n ", "\u2028", "\x0c", "\n\xa0\n"]
    odd, phrases = rng.sample(odd, rng.randint(1, 3)), rng.sample(phrases, 1)
    oddness, repeats, stops = (rng.choice([0, 0, 0.05, 0.2, 0.9]) for _ in range(3))
    common, longest = rng.choice([["the", "of", "be"]] * 9 + [["the"]]), rng.choice([2, 4, 9, 30])
    made = []
    for _ in range(rng.choice([0, 2, 8, 20, 40])):
        line = [*words(rng, rng.randint(0, longest)), rng.choice(common)]
        line = [rng.choice(odd) if rng.random() < oddness else word for word in line]
        line += phrases if rng.random() < 0.02 else []
        if made and rng.random() < repeats:
            line = rng.choice(made)[: rng.choice([5, 7, 10, 99])] + rng.choice([[], line])
        made.append(line if rng.random() < stops else [*line, "."])
    breaks = rng.choice([breaks, ["\n"], ["\n\n"]])
    return rng.choice(["", "", "\n"]) + "".join(
        " ".join(line) + rng.choice(breaks) for line in made
    )


@pytest.fixture
def datatrove(monkeypatch):
    """datatrove's verdicts, with simple stand-ins for spaCy."""

    def sentences(line, language):
        return ["", *re.findall(r"(?<!\S)[.!](?: [^\w\s]+(?!\S))* [^\w\s]*\w", line)]

    for module in ("gopher_repetition_filter", "gopher_quality_filter", "fineweb_quality_filter"):
        name = f"datatrove.pipeline.filters.{module}.split_into_words"
        monkeypatch.setattr(name, lambda text, language: text.split())
    monkeypatch.setattr("datatrove.pipeline.filters.c4_filters.split_into_sentences", sentences)
    return lambda text, groups: verdict(text, [filters()[group] for group in groups])


@pytest.mark.parametrize("groups", [GROUPS, *([group] for group in GROUPS)], ids="+".join)
def test_verdicts_reasons_and_edits_are_datatroves(groups, datatrove):
    rng = random.Random(0)
    pages = [odd_page(rng) for _ in range(400)]
    dataset("in", pages, shard_size=10**7)
    shardmill.curate("in", "out", rules=groups)

    expected = [datatrove(page, groups) for page in pages]
    found = {line["document"]: REASONS[line["rule"]] for line in removed("out")}
    assert found == {number: why for number, (why, _) in enumerate(expected) if why}
    assert texts("out") == [text for why, text in expected if not why]
    assert len(set(found.values())) >= 3
    for line in removed("out"):
        assert line["limit"] == RULES[line["rule"]].limit != line["value"]
        assert (line["value"] < line["limit"]) == line["rule"].startswith("min_")


PAGE = """\
Mr. Lee's mill (built in 1850) isn't far from the river... It grinds 20kg of wheat a day.[1]

- See https://example.org/the-mill for the hours of the mill.[citation needed] [2]
Tours of the mill start at 9am, and cost $5…
Book now

Tours of the mill start at 9am, and cost $5…
#mill #history

Book now

Book now

"Is it worth it?" Yes! Tours of the mill start at 9am, rain or shine."""
# These were measured with datatrove 0.10.1 and spaCy 3.8.
RECORDED = {
    "max_repeated_paragraphs": 0.1667,
    "max_repeated_paragraph_text": 0.0209,
    "max_repeated_lines": 0.3333,
    "max_repeated_line_text": 0.1571,
    "max_top_2_gram": 0.0628,
    "max_top_4_gram": 0.1335,
    "max_repeated_5_grams": 0.123,
    "max_repeated_10_grams": 0.0733,
    "max_words": 77,
    "max_mean_word_length": 3.6623,
    "max_ellipses": 0.0303,
    "max_bullet_lines": 0.0714,
    "max_ellipsis_lines": 0.1429,
    "min_words_with_letter": 0.697,
    "min_stop_words": 3,
    "min_sentences": 7,
    "min_punctuated_lines": 0.1111,
    "max_short_lines": 0.4444,
    "max_duplicate_line_text": 0.1626,
    "max_line_breaks": 0.1313,
}


@pytest.mark.parametrize("name", RECORDED)
def test_measured_values_are_datatroves(name):
    limits = {rule.name: rule.limit for rule in RULES.values() if rule.reason == EDITS}
    limits[name] = 0 if name.startswith("max_") else 1000
    (value,) = judge(as_batch(PAGE), [RULES[name].group], limits).values
    assert round(value, 4) == RECORDED[name]


def test_c4_cuts_lines_and_citations_and_each_of_its_rules_can_be_off():
    cited = "One[1] two[] three[edit][citation needed] [[23]] [a] [1-2] [٣"
    others = ["Too short", "z" * 1001 + " is long", "Turn on JAVASCRIPT now", "Our privacy policy"]
    dataset("in", ["\r\n".join([f" {cited}", *others, article(0)])])
    shardmill.curate("in", "out", rules="c4")
    assert texts("out") == ["One two three [] [a] [1-2] [٣\n" + article(0)]
    off = {name: "off" for name, rule in RULES.items() if not rule.reason}
    shardmill.curate("in", "whole", rules="c4", thresholds=off)
    assert texts("whole") == ["\n".join([cited, *others, article(0)])]


def test_a_cut_that_leaves_more_tokens_is_said_to_add_them():
    merged = [b"1]", b"[1]", b"e[1]", b"ne[1]", b"One[1]"]
    tokens = [*(bytes([byte]) for byte in range(256)), *merged]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    definition = from_ranks(ranks, r"\S+|\s+", {"<|endoftext|>": len(ranks)}, {})
    Path("tokenizer.json").write_bytes(definition.tokenizer_json)
    dataset("in", ["One[1] two three.\n" + article(0)], tokenizer="tokenizer.json")
    assert "(100.0%), adding 2 tokens" in run(*CURATE, "--rules", "c4").out
    (edit,) = lines("out/edited.jsonl")
    assert edit["cut_tokens"] == -2
    assert "2 more once cut" in run("shardmill", "show", "out", "--removed", edit["reason"]).out


@pytest.mark.parametrize("vocabulary", ["fitted", "sentencepiece"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_edits_equal_prep_and_are_accounted_for(vocabulary, shuffle, fitted, styles):
    tokenizer = fitted if vocabulary == "fitted" else styles[vocabulary]
    clean, held = [article(seed) for seed in range(12)], article(20)
    brief = "\n".join(["To be and the other."] + [f"A {n} it." for n in "bcde"])
    val = [with_boilerplate(held), "Lorem ipsum, and no more.\nMenu\n" + article(21)]
    copies = [val[0], held, with_boilerplate(held + " More."), article(21)]
    train = [*clean[:6], *map(with_boilerplate, clean[6:]), clean[6], *copies, "too few words"]
    # The last is long enough until its short lines are cut.
    train.append(brief + "\n" + "\n".join(words(random.Random(0), 120)))
    numbers = list(range(len(train) + len(val)))
    dataset("in", train, val, tokenizer, columns={"number": numbers})
    off = {"max_short_lines": None, "max_line_breaks": None}
    options = {"dedup": "near", "min_doc_tokens": 100, "shuffle": shuffle, "thresholds": off}
    out = shardmill.curate("in", "out", rules="web", **options)

    order = out.columns()["number"].to_pylist()
    assert (sorted(order), order != sorted(order)) == (numbers[:12], shuffle)
    write_jsonl(Path("clean.jsonl"), [clean[number] for number in order])
    shardmill.prepare("clean.jsonl", "prepared", tokenizer=tokenizer, val_fraction=0)
    source = shardmill.open("in")
    assert [ids.tolist() for ids in out] == [ids.tolist() for ids in shardmill.open("prepared")]
    assert list(map(out.origin, range(12))) == list(map(source.origin, order))
    assert texts("out", "val") == val

    reasons = ["exact duplicate"] * 3 + ["near duplicate"] * 2 + ["too short"] * 2
    assert [line["reason"] for line in removed("out")] == reasons
    counts, edits = manifest(Path("out"))["counts"], lines("out/edited.jsonl")
    assert [line["document"] for line in edits] == numbers[6:12]
    (cut,), gone = counts["cut_tokens"].values(), sum(counts["removed_tokens"].values())
    assert cut == sum(line["cut_tokens"] for line in edits)
    assert gone == sum(line["tokens"] for line in removed("out"))
    assert manifest(Path("in"))["counts"]["tokens"] == counts["tokens"] + gone + cut


def test_a_copy_of_val_goes_though_only_one_of_the_two_may_be_edited():
    first, second, third = (with_boilerplate(article(seed)) for seed in range(3))
    dataset("plain", [first], [second])
    train, val = [second, third, "too few words"], [first]
    dataset("masked", train, val, masks=[[1] * len(text) for text in [*train, *val]])
    shardmill.curate(["plain", "masked"], "out", rules="web")
    assert texts("out") == [third]
    assert not Path("out/edited.jsonl").exists()


def test_a_near_copy_of_val_goes_though_the_two_lose_other_lines():
    def in_short_lines(text):
        return re.sub(r"(\S+ \S+) ", "\\1\n", text)

    halves = [(article(seed), article(seed + 10)) for seed in range(3)]
    whole = ["\n".join(pair) for pair in halves]
    broken = [f"{first}\n{in_short_lines(second)}" for first, second in halves]
    menu = "\n".join(words(random.Random(0), 200))
    train = [broken[0], whole[1], f"{whole[2]}\n{menu}", article(5)]
    dataset("in", train, [whole[0], broken[1], broken[2]])
    shardmill.curate("in", "out", rules="c4", dedup="near")
    assert texts("out") == [article(5)]
    assert [line["match"]["document"] for line in removed("out")] == [0, 1, 2]


def test_a_span_of_val_is_cut_from_train_though_the_rules_would_cut_it_from_val():
    passage = article(0)
    dataset("in", [f"{article(1)}\n{passage}"], [passage.replace("\n", " ") + " JavaScript"])
    shardmill.curate("in", "out", rules="c4", dedup_spans=50)
    assert texts("out") == [article(1)]


def test_a_page_that_quotes_a_test_item_goes_though_the_rules_would_cut_the_quotation():
    item = f"{article(0, 2)} JavaScript".replace("\n", " ")
    dataset("in", [f"{article(1)}\n{item}", article(2)])
    shardmill.curate("in", "out", rules="c4", decontaminate=write_jsonl(Path("test.jsonl"), [item]))
    assert texts("out") == [article(2)]
    assert [line["reason"] for line in removed("out")] == ["contaminated"]


def test_retokenizing_the_result_of_all_stages_equals_curating_in_that_vocabulary(fitted, styles):
    pages = [with_boilerplate(article(seed)) for seed in range(12)]
    train = [*pages[1:], f"{pages[0]} More.", f"{article(20, 12)}\n{pages[2]}", "too few words"]
    stages = {"where": "n != 5", "rules": "web", "dedup": "near", "dedup_spans": 50}
    results = []
    for number, tokenizer in enumerate([fitted, *styles.values()]):
        dataset(f"in{number}", train, pages[:1], tokenizer, columns={"n": list(range(15))})
        out = shardmill.curate(f"in{number}", f"out{number}", shuffle=True, **stages)
        shardmill.retokenize("out0", f"again{number}", tokenizer)
        assert stream(Path(f"again{number}")) == stream(Path(f"out{number}"))
        results.append((out.columns().to_pylist(), texts(f"out{number}")))
    assert results[0] == results[1] == results[2] and article(20, 12) in results[0][1]


def test_a_source_that_the_rules_empty_is_named():
    dataset("web", [article(seed) for seed in range(20)])
    dataset("code", [f"x = {n}" for n in range(9)] + [article(30)])
    ended = run("shardmill", "curate", "web", "code", "--dry-run", "--rules=web", "--dedup-spans")
    assert "--rules removed 9 of 10 documents of code" in ended.err and "of web" not in ended.err
    assert "edited" not in ended.out


def test_a_page_with_no_words_has_a_finite_value():
    dataset("in", ["\n\n", article(0)])
    shardmill.curate("in", "out", rules="fineweb", thresholds={"min_lines": None})
    assert [line["value"] for line in removed("out")] == [2]


def test_a_document_that_its_text_would_not_restore_is_not_edited():
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode(with_boilerplate(article(0))).tolist()
    (bad_byte,) = (token for token in range(256) if tokenizer.token_bytes(token) == b"\xff")
    make_dataset("in", [[*ids, bad_byte]], tokenizer=tokenizer)
    shardmill.curate("in", "out", rules="web")
    assert stream(Path("out")) == stream(Path("in"))


def test_groups_and_thresholds_decide_the_job():
    dataset("in", [with_boilerplate(article(0)), article(1, 2), article(2, 6)])
    summary = run(*CURATE, "--rules", "web").out
    assert "removed 1 with too few words (33.3%)" in summary
    for typed in ("with too few words", "too few words", "min_words"):
        assert [each.document for each in shardmill.show("out", removed=typed)] == [1]
    assert "edited 1 for boilerplate lines and citations (33.3%)" in summary
    same = ["--rules", *reversed(GROUPS), "--thresholds", "min_words=50"]
    assert "already finished" in (ended := run(*CURATE, *same)).out + ended.err
    assert "--rules was" in refused(*CURATE, "--rules", "c4")
    changed = ["--rules", "web", "--thresholds", "min_words=off", "min-sentences=7"]
    assert "--thresholds was" in refused(*CURATE, *changed)

    run(*CURATE, *changed, "--overwrite")
    assert [(line["value"], line["limit"]) for line in removed("out")] == [(2, 7), (6, 7)]
    thresholds = {"min_sentences": 7.0, "min_words": None}
    shardmill.curate("in", "called", rules="web", thresholds=thresholds)
    assert contents(Path("called")) == contents(Path("out"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("gopher", "'gopher' is not one of web, gopher-repetition"),
        ("web --thresholds min_word=3", "'min_word' is not a rule. Did you mean min_words"),
        ("web --thresholds min_words", "is not NAME=VALUE"),
        ("web --thresholds max_short_lines=67", "max_short_lines: a fraction from 0 to 1, or off"),
        ("web --thresholds min_words=3 min_words=4", "gives min_words two values"),
        ("c4 --thresholds min_words=3", "add gopher-quality to --rules"),
    ],
)
def test_a_wrong_group_or_threshold_is_refused(flags, message):
    assert message in refused(*CURATE, "--rules", *flags.split())


def test_the_manual_lists_every_rule_with_its_limit():
    page = (ROOT / "docs/reference/rules.md").read_text()
    listed = re.findall(r"`(m(?:in|ax)_\w+)` \| ([\d.]+) \|", page)
    assert listed == [(rule.name, str(rule.limit)) for rule in RULES.values()]


@pytest.mark.soak
@pytest.mark.parametrize(
    "unit", ["a", "(", ".", "[1", "a@b-", "a.", "- ", "word ", "a b c\n", "\n"]
)
def test_one_huge_word_line_or_document_takes_linear_time(unit):
    dataset("in", [unit * (3_000_000 // len(unit))], shard_size=10**7)
    limits = {name: None for name, rule in RULES.items() if name != "max_citations"}
    assert len(shardmill.curate("in", "out", rules="web", thresholds=limits)) == 1
