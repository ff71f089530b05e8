"""Tokenizers: names and files in, one `Tokenizer` type out."""

from shardmill.tokenizer.batch import TokenBatch
from shardmill.tokenizer.load import TokenizerLike, load_tokenizer
from shardmill.tokenizer.tokenizer import Tokenizer

__all__ = ["TokenBatch", "Tokenizer", "TokenizerLike", "load_tokenizer"]
