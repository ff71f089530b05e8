"""Rewrites shards: `convert` changes their format, and `retokenize` their vocabulary.

Both run the same job (job.py), whose tasks are ranges of the source's shards. They differ in the
encoder. convert's `ShardEncoder` (encoder.py) keeps the ids, and only moves the delimiters.
retokenize's `Translator` (translate.py) decodes each document and encodes it again; cuts.py finds
where it may cut a stream that has no documents. `convert --to jsonl` (to_jsonl.py) is no job: one
process writes the text.
"""
