"""Compares texts, for the stages that remove near copies and quotations of test sets.

Both compare *words* (words.py), so case, spacing and the vocabulary of the shards do not matter.

similarity.py measures how alike two documents are.

testsets.py reads the *items* of test sets, items.py indexes them, and leaks.py decides whether a
document *leaks* one, by quoting enough of it.

windows.py serves the stage that cuts repeated spans. Its words are exact, with nothing folded.
"""
