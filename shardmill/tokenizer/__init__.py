"""Tokenizers: a name, files or another library's object in, and one `Tokenizer` type out.

`sources` brings each to a *definition*, which is a tokenizer.json and a little config. `analysis`
works out what that implies, and `cache` keeps the result. Two *engines* encode: the reference one
defines the tokens, and the fast one is checked against it. `losses` finds text that does not
come back from its tokens, and `splitting` compares two tokenizers. `chat` encodes conversations.
`fitting` makes a new vocabulary, with the merges that `pairs` finds.
"""

from shardmill.tokenizer.engines import TokenBatch
from shardmill.tokenizer.loading.load import TokenizerLike, load_tokenizer
from shardmill.tokenizer.tokenizer import Tokenizer

__all__ = ["TokenBatch", "Tokenizer", "TokenizerLike", "load_tokenizer"]
