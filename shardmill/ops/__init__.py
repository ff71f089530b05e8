"""The operations on data. Each is a command, and a Python call of the same name.

    prepare/        text to shards
    convert/        shards to another vocabulary (retokenize), or to another format (convert)
    score/          adds a column to a dataset, in place
    curate/         shards to a filtered, deduplicated, mixed or shuffled dataset
    fit_tokenizer/  text to a tokenizer.json
    classifier/     good and bad texts to a classifier, and its scores
    inspect/        info, show, search and verify, which only read
    report/         shards to an HTML page

prepare, convert and curate write shards. Each turns its options into a `Job`, has
`shardmill.jobs` run it, and prints a summary. The operations share these files:

    examples/           quotes the documents that curate removed or edited
    summary.py          what a job prints when it ends
    from_shards.py      checks and defaults for reading shards
    fitting.py          reads the texts to fit a tokenizer or a classifier to, and writes its file
    filter_function.py  calls a user's `filter=` function, and sends it to the workers
    filter_digest.py    hashes that function, so that a job can tell if it has changed
"""
