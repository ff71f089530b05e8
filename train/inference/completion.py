"""Continuing prompts, and turning their tokens into text as they come."""

import codecs
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from shardmill.errors import ShardmillError
from shardmill.vocab import Tokenizer
from train.inference.decoding import Decoder
from train.inference.sampling import Sampling
from train.model import GPT


class Completion:
    """What follows one prompt. `text` only ever grows, and by whole characters.

    It ends before the delimiter, the tokenizer's EOS or any of `stops`, or after `max_tokens`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        max_tokens: int,
        seed: Sequence[int],
        stops: Sequence[str] = (),
    ) -> None:
        self.prompt, self.text = list(prompt), ""
        self.tokens: list[int] = []
        self.ended: str | None = None  # "stop" or "length"
        self.random = np.random.default_rng(seed)
        self._tokenizer, self._max_tokens, self._stops = tokenizer, max_tokens, stops
        self._end_tokens = end_tokens(tokenizer)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # text that may turn out to be the start of a stop

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token in self._end_tokens:
            self.ended = "stop"
        else:
            self._held += self._characters.decode(self._bytes_of(token))
            if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
                self.ended, self._held = "stop", self._held[: min(found)]
            elif len(self.tokens) == self._max_tokens:
                self.ended = "length"
        # The bytes of a character that is unfinished at the end are never shown.
        free = len(self._held) if self.ended else self._start_of_possible_stop()
        self.text, self._held = self.text + self._held[:free], self._held[free:]

    def _bytes_of(self, token: int) -> bytes:
        # At the start of a document, SentencePiece's leading space is not part of the text.
        if len(self.prompt) == len(self.tokens) == 1:
            return self._tokenizer.decode_bytes([token])
        return self._tokenizer.token_bytes(token)

    def _start_of_possible_stop(self) -> int:
        for start in range(len(self._held)):
            if any(stop.startswith(self._held[start:]) for stop in self._stops):
                return start
        return len(self._held)


def end_tokens(tokenizer: Tokenizer) -> list[int]:
    """A model trained here ends a document with the delimiter; Meta's Llama does with its EOS."""
    eos = tokenizer.special_tokens.get(tokenizer.eos_token or "", tokenizer.delimiter)
    return list(dict.fromkeys([tokenizer.delimiter, eos]))


def complete(
    model: GPT, completions: Sequence[Completion], sampling: Sampling, reach: int, vocab_size: int
) -> Iterator[None]:
    """Add a token to each unfinished completion, and yield, until all have ended.

    The model sees at most `reach` tokens. Ids from `vocab_size` on only pad its embedding.
    """
    running = list(completions)
    decoder = Decoder(model, [completion.prompt for completion in running], reach)
    while running:
        logits = decoder.logits()[:, :vocab_size]
        if not logits.isfinite().all():
            raise ShardmillError(
                "the model's scores are not finite: try --precision fp32, or an earlier checkpoint"
            )
        # Drawn row by row and off the device, so that a seed means the same in any batch.
        draws = torch.from_numpy(np.array([completion.random.random() for completion in running]))
        tokens = sampling.choose(logits, draws.to(logits.device)).tolist()
        decoder.append(tokens)
        for completion, token in zip(running, tokens, strict=True):
            completion.add(token)
        kept = [row for row, completion in enumerate(running) if not completion.ended]
        if len(kept) < len(running):
            decoder.keep(kept)
            running = [running[row] for row in kept]
        yield
