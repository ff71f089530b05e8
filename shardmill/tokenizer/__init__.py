"""One `Tokenizer` type for every vocabulary, whichever library or file it came from.

- A *definition* is a tokenizer.json and a little config. loading/ converts every input to one.
- Its *traits* are what analysis.py learns by trying it on the texts of probe.py. That takes
  seconds, so cache.py keeps them on disk, with the table of each token's bytes.
- Two *engines* encode text. The reference engine (tiktoken or `tokenizers`) defines the tokens.
  The fast one is used where it agrees with the reference. It is fastokens, or for a vocabulary
  that does not split text at spaces, our own in bpe/.

round_trip.py finds text that a tokenizer loses, and compare.py finds where two tokenizers differ.
chat/ encodes conversations, and fitting/ makes a new vocabulary.
"""

from shardmill.tokenizer.loading.load import TokenizerLike, load_tokenizer
from shardmill.tokenizer.token_batch import TokenBatch
from shardmill.tokenizer.tokenizer import Tokenizer

__all__ = ["TokenBatch", "Tokenizer", "TokenizerLike", "load_tokenizer"]
