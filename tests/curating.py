"""Text with planted copies and quotations, and plain statements of what curation should find."""

import functools
import json
import random
import re
from pathlib import Path

import shardmill
from tests.datasets import byte_tokenizer, make_dataset


@functools.cache
def _lexicon():
    rng = random.Random(0)
    return ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 7))) for _ in range(5000)]


def words(rng, count):
    return rng.choices(_lexicon(), k=count)


def sentences(count, seed=0, lengths=(20, 60)):
    """Unrelated texts."""
    rng = random.Random(seed)
    return [" ".join(words(rng, rng.randint(*lengths))) for _ in range(count)]


def jaccard(first, second):
    """For ASCII prose."""
    sets = []
    for text in (first, second):
        found = re.findall("[a-z0-9]+", text.lower())
        sets.append({tuple(found[at : at + 5]) for at in range(max(len(found) - 4, 1))})
    return len(sets[0] & sets[1]) / len(sets[0] | sets[1])


def variant(rng, text, similarity):
    """Words are changed here and there, and then added, until it is just about that similar."""
    changed = text.split()
    while True:
        trial = list(changed)
        trial[rng.randrange(len(trial))] = words(rng, 1)[0]
        if jaccard(text, " ".join(trial)) < similarity:
            break
        changed = trial
    while jaccard(text, " ".join(longer := changed + words(rng, 1))) >= similarity:
        changed = longer
    return " ".join(changed)


def restyled(rng, text):
    """The same words, in other case, punctuation and spacing."""
    gaps = [" ", ", ", "  ", "\n", " - ", ".\t", "\u00a0", "\u2014", '" (']
    cases = [str.upper, str.lower, str.title]
    return "".join(rng.choice(cases)(word) + rng.choice(gaps) for word in text.split())


def dataset(folder, train, val=(), tokenizer=None, **options):
    tokenizer = shardmill.load_tokenizer(tokenizer) if tokenizer else byte_tokenizer()
    ids = [[tokenizer.encode(text) for text in texts] for texts in (train, val)]
    return make_dataset(folder, *ids, tokenizer=tokenizer, **{"shard_size": 50_000} | options)


def texts(path, split="train"):
    data = shardmill.open(path, split)
    return [data.text(number) for number in range(len(data))]


def lines(path):
    return (
        list(map(json.loads, Path(path).read_bytes().splitlines())) if Path(path).exists() else []
    )


def removed(folder):
    return lines(Path(folder, "removed.jsonl"))


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def messy(count, seed=0):
    """Documents, among them copies and quotations of the test items that are also returned."""
    rng, items = random.Random(seed), sentences(40, seed + 1)
    documents = sentences(count, seed, (30, 150))
    for number in range(0, count, 10):
        text = documents[number]
        quotation = rng.choice(items)
        made = [text, restyled(rng, text), variant(rng, text, rng.uniform(0.7, 0.95))]
        documents.append([*made, f"{documents[number + 1][:199]} {quotation}"][number // 10 % 4])
    documents += [
        "東京は日本の首都です。人口はとても多いです。" * 2 + end for end in ("", "!", "é😀")
    ]
    rng.shuffle(documents)
    return documents, items
