"""Tokenize the good rows of a `datasets.Dataset`. A second run finds the work done."""

import random

import datasets

import shardmill

# These made-up rows stand in for a dataset with scores, such as HuggingFaceFW/fineweb-edu.
chance = random.Random(0)
words = ["the", "miller", "grinds", "grain", "and", "river", "turns", "wheel"]
pages = datasets.Dataset.from_list(
    [
        {"text": " ".join(chance.choices(words, k=40)), "score": chance.uniform(0, 5)}
        for _ in range(2000)
    ]
)

data = shardmill.prepare(
    pages.shuffle(seed=0),
    out="shards/good",
    tokenizer="gpt2",
    filter=lambda row: row["score"] > 3,
)
print(f"{len(data):,} documents and {data.num_tokens:,} tokens to train on")
print(f"the first, from {data.origin(0)}: {data.text(0)[:60]}")
