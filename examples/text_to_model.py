"""Prepare Python's own help pages, train a model on them, then generate, evaluate and export."""

from pydoc_data.topics import topics

import shardmill

paragraphs = (paragraph for page in topics.values() for paragraph in page.split("\n\n\n"))
data = shardmill.prepare(paragraphs, out="shards/help", tokenizer="gpt2", val_fraction=0.1)
print(f"{len(data):,} documents, {data.num_tokens:,} tokens")

run = shardmill.train(data, out="runs/help", steps=40, seq_len=64, batch_size=4, val_tokens=1024)
print(run.generate("The return value", max_tokens=30, seed=0))
print(f"{run.evaluate(data, limit=5)['bpb']:.2f} bits per byte")
run.export("exports/help")
