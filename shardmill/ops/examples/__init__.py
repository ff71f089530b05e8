"""Short quotations of documents, as a dry run, `show --removed` and `report` give them.

An *excerpt* (excerpts.py) is a part of a document's text, with its place and columns. An *example*
(examples.py) is an excerpt of a document that curate removed or edited, with the reason and what it
matches. comparing.py finds the passages to mark in it.

A curated dataset stores none of the text that was removed. Its removed.jsonl and edited.jsonl point
into the sources, and curated.py reads the text there, if they are still as they were.
"""
