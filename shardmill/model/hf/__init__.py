"""Loads and writes models in the format of Hugging Face's transformers.

*Loading.* `files.py` finds a pretrained model's files, and `load.py` builds the model. It runs as
our GPT if `architectures.py` can translate its config and weights. Otherwise it runs in its own
class, through `transformers_class.py`, the only module that imports transformers.

The *base* of a run is the pretrained model that it started from. `base.py` keeps the base's config
files, so that the run's export can look like it. `new_vocabulary.py` moves a model to the
vocabulary of other data.

An *export* is a folder that transformers loads. `export.py` writes it, with the config and weights
from `convert.py` and the tokenizer's files from `export_tokenizer.py`. `transformers4.py` makes it
load in transformers 4.57 too, and `export_state.py` holds what it records about itself.

`sequence_classifier.py` runs a classifier of texts, for `score`.
"""
