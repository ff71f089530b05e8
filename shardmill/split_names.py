"""The words by which a file's name, or a row's `split` field, names its split."""

VAL_FRACTION = 0.01  # the share that is held out by default, of data that names no val split

# For token shards. A new word here would change which files of an existing dataset are trained on.
SHARD_SPLIT_WORDS = {
    "train": "train",
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val"),
    "test": "test",
}

# Text files and their rows come with more spellings.
TEXT_SPLIT_WORDS = SHARD_SPLIT_WORDS | {
    "training": "train",
    "evaluation": "val",
    **dict.fromkeys(("testing", "heldout", "holdout"), "test"),
}
