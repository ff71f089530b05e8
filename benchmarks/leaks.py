"""Measures decontamination on published test sets.

Usage: python -m benchmarks.leaks PROSE.txt TEST_SET...

Every second row of a set is the test set, in its own layout. Pages quote each row in several ways.
Those that quote a row of the test set should go, and those that quote another row should stay.
"""

import contextlib
import io
import json
import random
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import shardmill

_MOST_ROWS, _FEWEST_WORDS = 2600, 10
# The fields that a page would show, with the question first. A row uses the first layout that fits.
_LAYOUTS = [
    ("question", "answer"),
    ("text", "code", "test_list"),
    ("goal", "sol1", "sol2"),
    ("query", "choices"),
    ("prompt", "canonical_solution"),
    ("context", "continuation"),
    ("context", "answer"),
]


def _lettered(texts: list[str], rng: random.Random) -> str:
    answers = rng.sample(texts[1:], len(texts) - 1)
    return f"Question: {texts[0]}\n" + "".join(
        f"{chr(ord('A') + n)}. {answer}\n" for n, answer in enumerate(answers)
    )


def main(prose: str, *test_sets: str) -> None:
    words, rng = Path(prose).read_text().split(), random.Random(0)

    def filler() -> str:
        start = rng.randrange(len(words) - 300)
        return " ".join(words[start : start + 300])

    ways: dict[str, Callable[[list[str]], str]] = {
        "In order": "\n".join,
        "Reversed": lambda texts: "\n".join(texts[::-1]),
        "Lettered": lambda texts: _lettered(texts, rng),
        "In prose": lambda texts: f"{filler()} {' '.join(texts)} {filler()}",
        "Question only": lambda texts: texts[0],
    }
    print("| Test set | Rows |", " | ".join(ways), "|")
    for path in map(Path, test_sets):
        lines = path.read_text().rstrip("\n").split("\n")[:_MOST_ROWS]
        rows = [_texts_of(line, path.suffix) for line in lines]
        pages = [
            (way, n, quote(texts)) for way, quote in ways.items() for n, texts in enumerate(rows)
        ]
        gone = _removed([text for *_, text in pages], lines[::2], path.name)
        # A row that repeats a test row's question word for word is a real leak, so do not count it.
        questions = [_plain(texts[0]) for texts in rows[::2] if _is_long_enough(texts[:1])]
        repeats = [any(map(_plain(texts[0]).__contains__, questions)) for texts in rows]
        cells = []
        for way in ways:
            quoted = [texts[:1] if way == "Question only" else texts for texts in rows]
            verdicts: list[list[bool]] = [[], []]
            for number, (its_way, n, _) in enumerate(pages):
                is_repeat = n % 2 and repeats[n]
                if its_way == way and not is_repeat and _is_long_enough(quoted[n]):
                    verdicts[n % 2].append(number in gone)
            cells.append(" / ".join(f"{100 * sum(each) / len(each):.1f}" for each in verdicts))
        print(f"| {path.stem} | {len(rows):,} |", " | ".join(cells), "|", flush=True)


def _texts_of(line: str, suffix: str) -> list[str]:
    if suffix == ".tsv":
        return line.split("\t")
    row = json.loads(line)
    values = [row[name] for name in next(names for names in _LAYOUTS if row.keys() >= set(names))]
    texts = [text for value in values for text in (value if isinstance(value, list) else [value])]
    return [texts[0].removeprefix("Question: ").removesuffix("\nAnswer:"), *texts[1:]]


def _plain(text: str) -> str:
    return " ".join(["", *re.findall(r"\w+", text.lower()), ""])


def _is_long_enough(texts: list[str]) -> bool:
    """Count words by spaces. Every question of MGSM has ten, also where no spaces show them."""
    text = " ".join(texts)
    is_unspaced = re.search("[\u0e00-\u0e7f\u3040-\u9fff]", text)
    return bool(is_unspaced) or sum(any(map(str.isalnum, w)) for w in text.split()) >= _FEWEST_WORDS


def _removed(pages: list[str], lines: list[str], name: str) -> set[int]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        test_set, source, out = (Path(folder, each) for each in (name, "pages", "out"))
        test_set.write_text("\n".join(lines) + "\n")
        shardmill.prepare([{"text": page} for page in pages], source, val_fraction=0, workers=1)
        reading: dict[str, Any] = {"header": "none"} if name.endswith(".tsv") else {}
        shardmill.curate(source, out, decontaminate=test_set, workers=1, **reading)
        removed = (out / "removed.jsonl").read_bytes().splitlines()
        return {json.loads(line)["document"] for line in removed}


if __name__ == "__main__":
    main(*sys.argv[1:])
