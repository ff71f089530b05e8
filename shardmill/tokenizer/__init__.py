"""Tokenizers: names and files in, one `Tokenizer` type out."""

from shardmill.tokenizer.batch import TokenBatch
from shardmill.tokenizer.load import load_tokenizer
from shardmill.tokenizer.tokenizer import Tokenizer

__all__ = ["TokenBatch", "Tokenizer", "load_tokenizer"]
