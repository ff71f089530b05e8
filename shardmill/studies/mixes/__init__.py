"""The mathematics of `tune-mix`. A *mix* is an array of the sources' shares, which sum to 1.

draw.py picks the mixes to try. model.py fits a law to their scores, validation.py measures how well
it predicts, and proposal.py finds its best mix. A source's *cap* is the most share it may have.
"""
