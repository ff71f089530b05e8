"""The GPT, and what is done with any model: its loss, generation, and trade with transformers.

A model is a module whose `forward(ids)` gives logits. `gpt.py` is ours, shaped by `config.py`.
`objective.py` turns any model into a loss, and takes the fast path of `fused_loss.py` for ours.

Shapes: B rows, T tokens, C channels, H heads, D a head's size, V the vocabulary.
"""
