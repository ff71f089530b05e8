"""A classifier tells good texts from bad ones, by logistic regression on hashed word n-grams.

- A text's *features* count its words and pairs of words, each hashed to one of many *buckets*.
  features.py makes them, for fitting and for scoring alike.
- A `Classifier` has a weight for each bucket. model.py scores with it, and defines its file.
- The *examples* of one side, good or bad, are a sample of its distinct texts. examples.py keeps
  their features in a temporary file, so memory does not grow with them.

fit.py runs `fit-classifier`, for the options in options.py. regression.py finds the weights, and
measures them on held-out examples.
"""

BUCKET_BITS = 18  # the weights then take 1 MB, and stay in the processor's cache
BUCKETS = 1 << BUCKET_BITS
