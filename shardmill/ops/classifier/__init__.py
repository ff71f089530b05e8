"""A quality classifier: logistic regression on the tf-idf of hashed words and pairs of words.

features.py turns texts into counts of hashed n-grams, for fitting and for scoring alike. model.py
has the `Classifier`, which scores texts, and its file.
"""
