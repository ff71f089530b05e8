"""Packing decides which tokens go in which row. It looks only at positions and lengths.

`layout.py` describes a row as a list of *slices* of the token stream, which other code then copies.
`packers.py` makes those rows, with the compiled loops of `kernels.py`. `conversations.py` cuts a
conversation that is longer than a row, so that no reply is trained without its prompt.
"""
