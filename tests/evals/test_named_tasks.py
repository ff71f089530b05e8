"""Named tasks on the stand-in Hub, with made-up rows. The prompts are lm-evaluation-harness's."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.errors import ShardmillError
from shardmill.evals.tasks import read_tasks
from tests.commands import ROOT
from tests.hub import hub_server

pytestmark = pytest.mark.slow

SIZE = 40  # rows in each split


def arc(word):
    choices = {"text": ["a", "b"], "label": ["A", "B"]}
    return {"question": word, "choices": choices, "answerKey": "B"}


# By name: the repository and config; the scored split, and that of the shots; how many shots the
# harness draws to get two; a row about a word; and that row's text, once solved.
TASKS = {
    "arc_easy": ("allenai/ai2_arc", "ARC-Easy", "test", "train", 2, arc, "Question: {}\nAnswer: b"),
    "arc_challenge": (
        "allenai/ai2_arc", "ARC-Challenge", "test", "train", 2, arc, "Question: {}\nAnswer: b"),
    "piqa": (
        "baber/piqa", "default", "validation", "train", 3,
        lambda word: {"goal": word, "sol1": "a", "sol2": "b", "label": 1},
        "Question: {}\nAnswer: b"),
    "hellaswag": (
        "Rowan/hellaswag", "default", "validation", "train", 3,
        lambda word: {"activity_label": word, "ctx_a": "So", "ctx_b": "he", "endings": ["a", "b"],
                      "label": "1"},
        "{}: So He b"),
    "winogrande": (
        "allenai/winogrande", "winogrande_xl", "validation", "train", 3,
        lambda word: {"sentence": f"{word} _ won.", "option1": "a", "option2": "b", "answer": "2"},
        "{} b won."),
    "boolq": (
        "aps/super_glue", "boolq", "validation", "train", 3,
        lambda word: {"passage": word, "question": "so", "label": 1},
        "{}\nQuestion: so?\nAnswer: yes"),
    "lambada": (
        "EleutherAI/lambada_openai", "default", "test", "test", 2,
        lambda word: {"text": f"{word} end"}, "{} end"),
}  # fmt: skip


def mmlu(split):
    row, subjects = {"choices": list("wxyz"), "answer": 3}, ("world_history", "law")
    return [row | {"question": f"{split} {s} {n} ", "subject": s} for s in subjects for n in "012"]


def read_all(folder):
    """Publish each dataset in turn, and return what its task holds, or the error."""

    def publish(repo, config, splits):
        (own := folder / str(len(hub.commits))).mkdir()
        for split, rows in splits.items():
            pq.write_table(pa.Table.from_pylist(rows), own / f"{split}.parquet")
        files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
        card = json.dumps({"configs": [{"config_name": config, "data_files": files}]})
        (own / "README.md").write_text(f"---\n{card}\n---\n")
        hub.repo = repo
        hub.publish(own)

    def read(source, shots=2):
        try:
            [task] = read_tasks({}, [source], 2, shots).values()
        except ShardmillError as error:
            return str(error)
        pairs = [task.pairs(index) for index in range(2)]
        return {"name": task.name, "texts": task.texts(), "pairs": pairs, "at": list(task.numbers)}

    found = {}
    with hub_server("someone/else", folder) as hub:
        os.environ.update(hub.env, HF_HOME=f"{folder}/home", SHARDMILL_CACHE=f"{folder}/cache")
        found["missing"] = read("arc")
        for name, (repo, config, scored, pool, _, row, _) in TASKS.items():
            publish(
                repo, config, {s: [row(f"{s}{n}") for n in range(SIZE)] for s in (scored, pool)}
            )
            found[name] = read(name)
        publish("cais/mmlu", "all", {"test": mmlu("test"), "dev": mmlu("dev")})
        found["mmlu"] = read("MMLU", shots=1)
        publish("someone/quiz", "main", {"test": [arc("Why?"), arc("How?")]})
        found["any"] = read("hf:someone/quiz:main:test", shots=0)
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """`datasets` reads the endpoint when it is imported, so this takes a process of its own."""
    command = [sys.executable, "-m", "tests.evals.test_named_tasks", tmp_path_factory.mktemp("hub")]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("name", TASKS)
def test_a_name_gives_the_harnesss_split_prompt_and_shots(found, name):
    _, _, scored, pool, drawn, _, text = TASKS[name]
    assert found[name]["texts"] == [text.format(f"{scored}{n}") for n in range(2)]
    generator = random.Random(1234)
    shot = text.replace(" end", "  end")  # the harness has two spaces before a shot's last word
    for pairs, own in zip(found[name]["pairs"], found[name]["texts"], strict=True):
        shots = [shot.format(f"{pool}{n}") for n in generator.sample(range(SIZE), drawn)[:2]]
        assert "".join(pairs[-1]) == "\n\n".join([*shots, own])


def test_mmlu_takes_its_subjects_in_turn_each_with_its_first_shots(found):
    history, law = found["mmlu"]["pairs"]
    options = "\nA. w\nB. x\nC. y\nD. z\nAnswer:"
    heading = "The following are multiple choice questions (with answers) about"
    prompt = f"{heading} law.\n\ndev law 0{options} D\n\ntest law 0{options}"
    assert law == [[prompt, f" {letter}"] for letter in "ABCD"]
    assert history[0][0].startswith(f"{heading} world history.\n\ndev world_history 0")
    assert found["mmlu"]["at"] == [0, 3]


def test_any_split_on_the_hub_is_a_task(found):
    assert found["any"]["name"] == "quiz:main:test"
    assert found["any"]["texts"][1] == "Question: How?\nAnswer: b"


def test_a_missing_dataset_says_what_to_do(found):
    assert "allenai/ai2_arc was not found" in found["missing"]
    assert found["missing"].endswith("To use a copy, give task its file")


if __name__ == "__main__":
    print(json.dumps(read_all(Path(sys.argv[1]))))
