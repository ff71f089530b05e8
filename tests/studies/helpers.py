"""Real text in a vocabulary of bytes, and studies that take a fraction of a second."""

import argparse
import functools
import inspect
import pydoc_data.topics
import random

import shardmill
from tests.datasets import make_dataset

TINY = {"layers": 1, "width": 16, "heads": 2, "seq_len": 32, "batch_size": 4, "steps": 3}
TINY |= {"device": "cpu", "peak_tflops": 0.1, "val_tokens": 32, "threads": 1}
FLAGS = [word for name, value in TINY.items() for word in (f"--{name.replace('_', '-')}", value)]


@functools.cache
def paragraphs(kind):
    """Return paragraphs in a random order, of which no two share a run of six words."""
    prose = "\n\n".join(pydoc_data.topics.topics.values())
    text = prose if kind == "prose" else inspect.getsource(argparse) + inspect.getsource(inspect)
    kept, seen = [], set()
    for paragraph in text.split("\n\n"):
        words = "".join(c if c.isalnum() else " " for c in paragraph.lower()).split()
        runs = {tuple(words[at : at + 6]) for at in range(len(words) - 5)}
        if len(words) >= 20 and not runs & seen and (kind == "code" or paragraph[0].isalpha()):
            kept.append(paragraph.strip())
        seen |= runs
    random.Random(0).shuffle(kept)
    return kept


def text_dataset(folder, texts, tokenizer=None):
    encode = tokenizer.encode if tokenizer else lambda text: list(text.encode())
    val = [encode("Some text for each run's own validation, which no study looks at.")]
    return make_dataset(
        folder, list(map(encode, texts)), val, tokenizer=tokenizer, shard_size=10**5
    )


def ablate(data, arms, out, **settings):
    sets = {"val_set": {"held": data / "held.jsonl"}}
    return shardmill.ablate(arms, out=out, **TINY | sets | settings)


def trained_at(out):
    """Return when each run's checkpoint was written."""
    files = out.glob("arms/*/*/checkpoints/*/model.safetensors")
    return {"/".join(file.parts[-5:-3]): file.stat().st_mtime_ns for file in files}
