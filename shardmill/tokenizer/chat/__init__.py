"""Conversations to tokens: rendered as transformers does, with a mask on the assistant's.

`template` runs a chat template, and traces which message each stretch of its text belongs to.
`inputs` gives it the messages in a form that it takes, and `escapes` hides the special tokens that
they spell. `omissions` finds what it leaves out. `replies` picks what the model must write, and
`encoder` makes the tokens and the mask.
"""

from shardmill.tokenizer.chat.encoder import ChatEncoder

__all__ = ["ChatEncoder"]
