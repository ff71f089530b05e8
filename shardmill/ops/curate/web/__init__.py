"""The rules that clean English web pages: Gopher's, C4's and FineWeb's, as datatrove applies them.

rules.py is the table of rules. Each rule has a *measure*, such as the share of a page's lines that
are repeats, and a *limit* for it. measures.py takes the measures, in the order of the table.

It works on a batch of `Pages` (pages.py), which is one array of characters. A line, a paragraph or
a whole page is a *span* of that array. A *word* is what spaCy calls a token, so a punctuation mark
is a word too.

The other files are the loops that numba compiles, and their tables:

    characters.py     the kinds of characters
    spans.py          decoding, stripping, searching and joining spans
    words.py          cutting text into words, with the exceptions in special_cases.py
    counting.py       counting words, sentences and repeats
"""
