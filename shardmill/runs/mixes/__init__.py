"""Tunes the weights of the sources in a mix, from the scores of small trials."""
