"""The operations on data. Each is a command, and a Python call of the same name.

    prepare/        text to shards
    convert/        shards to another vocabulary (retokenize), or to another format (convert)
    curate/         shards to a filtered, deduplicated, mixed or shuffled dataset
    fit_tokenizer/  text to a tokenizer.json
    inspect/        info, show, search and verify, which only read

The first three write shards. Each turns its options into a `Job`, has `shardmill.jobs` run it, and
prints a summary (summary.py, unread_inputs.py). from_shards.py has helpers for those that read
shards, and user_filter.py and filter_digest.py handle a user's `filter=` function.
"""
