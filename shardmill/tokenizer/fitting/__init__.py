"""Fits a new vocabulary to a corpus.

`bpe` counts the words and builds the tokenizer. `pairs` is its inner loop, which finds the merges.
"""
