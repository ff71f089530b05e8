"""Encodes conversations as transformers does, with a mask that trains only on the replies.

`ChatEncoder` (encoder.py) takes each conversation through these stages:

1. inputs.py converts the messages to a form that the chat template accepts.
2. escapes.py hides any special tokens that the messages spell, so that they stay text.
3. template.py runs the template, and traces which message wrote each part of the text. A tokenizer
   with no template gets one from defaults.py.
4. omissions.py checks that the template left nothing out.
5. replies.py finds the assistant's replies in the text.
"""

from shardmill.tokenizer.chat.encoder import ChatEncoder

__all__ = ["ChatEncoder"]
