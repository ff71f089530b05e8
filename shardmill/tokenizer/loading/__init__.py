"""Loads a `Tokenizer` from a name, from files, or from another library's object.

`load` is the entry point. `lookup` converts each kind of input to a tokenizer.json, with
`other_formats` for other files and `added_tokens` for tokens that only a config file lists.
`delimiter` then finds the token that separates documents.
"""
