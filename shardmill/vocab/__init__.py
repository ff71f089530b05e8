"""Tokenizers: names and files in, one `Tokenizer` type out."""

from shardmill.vocab.batch import TokenBatch
from shardmill.vocab.load import load_tokenizer
from shardmill.vocab.tokenizer import Tokenizer

__all__ = ["TokenBatch", "Tokenizer", "load_tokenizer"]
