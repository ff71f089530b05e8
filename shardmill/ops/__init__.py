"""The operations that write shards or tokenizers, one Python call each.

`prepare`, `retokenize`, `convert` and `curate` check their settings, describe a `Job` with an
encoder of their own, and run it. `fit_tokenizer` reads the same sources, in one process, and
`search` only reads.
"""
