"""Which held-out documents a study leaves out."""

import json
import random

import pytest

import shardmill
from shardmill.errors import ShardmillError
from shardmill.tokenizer import load_tokenizer
from tests.commands import write_jsonl, write_llmc
from tests.curating import write_rows
from tests.datasets import byte_tokenizer
from tests.studies.helpers import ablate, paragraphs, text_dataset

pytestmark = pytest.mark.usefixtures("inline_studies")


def scored(out):
    """Return the texts that the first run was given."""
    (line,) = [x for x in next(out.glob("arms/*/*/settings.toml")).open() if "held=" in x]
    with open(json.loads(line.partition(" = ")[2])[0].removeprefix("held=")) as file:
        return {json.loads(row)["text"] for row in file}


def test_copies_are_found_in_any_arm_vocabulary_and_disguise(data, tmp_path, fitted, monkeypatch):
    monkeypatch.setattr("shardmill.studies.held_out._TASK_TOKENS", 500)
    long = [text for text in paragraphs("prose")[345:] if len(text.split()) >= 50]
    rng, other = random.Random(0), paragraphs("code")[:40]
    thai, other_thai = (
        "".join(rng.choices(["กิน", "ข้าว", "บ้าน", "น้ำ", "ไป", "มา", "คน", "ดี"], k=60))
        for _ in range(2)
    )
    edited = " ".join("zebra" if n % 20 == 9 else w for n, w in enumerate(long[2].split()))
    words = long[4].split()
    leaked = {
        long[0]: [long[0]],
        long[1]: ["  ".join(long[1].upper().split())],
        long[2]: [edited],
        long[3]: [f"{other[0]}\n{long[3]}\n{other[1]}"],
        long[4]: [" ".join(words[:25]), other[2], " ".join(words[25:])],
        "Short and sweet.": ["short and sweet"],
        thai: [thai],
    }
    safe = {
        long[5]: [" ".join(long[5].split()[:10])],
        long[6]: [" ".join(reversed(long[6].split()))],
        "Short but sour.": ["Short but sweet."],
        other_thai: [],
    }
    copies = [*leaked.values(), *safe.values()]
    first, second = ([text for own in copies[n::2] for text in own] + other[3:] for n in (0, 1))
    arms = {
        "bytes": [data / "little", text_dataset(tmp_path / "first", first)],
        "fitted": text_dataset(tmp_path / "second", second, load_tokenizer(fitted)),
    }
    sets = {"held": write_jsonl(tmp_path / "held.jsonl", [*leaked, *safe])}
    study = ablate(data, arms, tmp_path / "study", val_set=sets, seeds=1)
    assert scored(tmp_path / "study") == set(safe)
    assert study.sets["held"]["left_out"] == len(leaked)


def test_a_long_document_loses_only_its_leaked_passages(data, tmp_path):
    prose = paragraphs("prose")
    (tmp_path / "book.txt").write_text("\n".join(prose[:70] + prose[330:]))
    sets = {"held": tmp_path / "book.txt"}
    ablate(data, {"prose": data / "prose"}, tmp_path / "study", val_set=sets, seeds=1)
    rest = "".join(scored(tmp_path / "study"))
    assert prose[0] not in rest and prose[40] not in rest and prose[-1] in rest


def test_a_leaked_part_of_a_document_is_cut_out_of_it(data, tmp_path):
    prose = paragraphs("prose")
    (tmp_path / "page.txt").write_text("\n".join(prose[330:340] + prose[300:305] + prose[340:350]))
    sets = {"held": tmp_path / "page.txt"}
    study = ablate(data, {"a": data / "little"}, tmp_path / "study", val_set=sets, seeds=1)
    (rest,) = scored(tmp_path / "study")
    assert not any(text in rest for text in prose[300:305])
    assert all(text in rest for text in prose[330:338] + prose[342:350])
    assert "1 document" in repr(study) and "without parts of 1 that an arm holds" in repr(study)


def test_shards_with_no_documents_are_searched_too(data, tmp_path):
    prose = paragraphs("prose")
    shard = write_llmc(tmp_path / "all.bin", list("\n".join(prose[300:335]).encode()))
    byte_tokenizer().save(tmp_path / "bytes")
    hints = {"tokenizer": tmp_path / "bytes", "delimiter": "none"}
    ablate(data, {"stream": shard}, tmp_path / "study", seeds=1, **hints)
    assert scored(tmp_path / "study") == set(prose[335:345])


def test_a_set_that_has_leaked_whole_is_refused(data, tmp_path):
    sets = {"seen": write_jsonl(tmp_path / "seen.jsonl", paragraphs("prose")[:9])}
    with pytest.raises(ShardmillError, match="nothing is left of seen"):
        ablate(data, {"prose": data / "prose"}, tmp_path / "study", val_set=sets)


def test_a_task_is_judged_by_the_right_answers_that_no_arm_holds(data, tmp_path):
    texts = [" ".join(text.split()[:20]) for text in paragraphs("prose")[326:334]]
    rows = [{"question": text[:-9], "choices": ["no", text[-9:]], "answer": "B"} for text in texts]
    quiz, unseen = (
        write_rows(tmp_path / f"{n}.jsonl", rows[at:]) for n, at in [("quiz", 0), ("b", 4)]
    )
    study = ablate(
        data, {"a": data / "little"}, tmp_path / "study", val_set=None, task=quiz, seeds=1
    )
    assert study.sets == {"quiz": {"examples": 4, "left_out": 4}}
    expected = shardmill.evaluate(tmp_path / "study/arms/a/seed-0", task=unseen)["b"]["bpb"]
    assert study.arms["a"]["quiz"]["bpb"] == [pytest.approx(expected)]
