"""Our own BPE engine, for vocabularies that do not split text at spaces: SuperBPE's and Llama-2's.

BPE merges the pair of lowest rank until none is left. On a whole document that is slow, so the
engine finds short stretches that give the same tokens when they are merged alone.

- The *first stage* is the merges before the first one that joins two words. Llama-2 has no others.
- A *piece* ends between two bytes that no first-stage merge joins. It is about a word long, so its
  first-stage tokens are usually in a cache.
- A *phrase* ends between two first-stage tokens that no longer token joins. It gets all the merges.

rules.py reads a tokenizer.json, engine.py builds the tables, and kernels.py has the loops.
"""
