"""Generates text: samples one token after another, and turns the tokens into text."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from shardmill.errors import ShardmillError, named
from shardmill.model.decoder import Decoder
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.chat import ChatEncoder


@dataclass(frozen=True)
class Sampling:
    """How to choose a token. The fields apply in this order, as in transformers."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Choose a token for each row of `logits`, given a uniform draw from [0, 1) for each."""
        if self.temperature == 0:
            return logits.argmax(dim=1)
        cumulative = self._weights(logits).cumsum(dim=1)
        # The thresholds lie in (0, total], so a token of weight zero is never chosen.
        thresholds = (1 - draws[:, None]) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, thresholds)[:, 0]

    def _weights(self, logits: Tensor) -> Tensor:
        """Return each token's probability relative to the likeliest, or 0 if it is filtered out."""
        logits = logits.double()  # in fp32, a running sum over the vocabulary loses the rare tokens
        weights = ((logits - logits.amax(dim=1, keepdim=True)) / self.temperature).exp()
        if self.top_k is not None and self.top_k < weights.shape[1]:
            weights = weights.where(logits >= logits.topk(self.top_k).values[:, -1:], 0)
        if self.top_p < 1:
            ranked, order = weights.sort(dim=1, descending=True, stable=True)
            needed = ranked.cumsum(dim=1) - ranked < self.top_p * ranked.sum(dim=1, keepdim=True)
            weights = weights.scatter(1, order, ranked.where(needed, 0))
        return weights.where(weights >= self.min_p, 0)


class Completion:
    """The tokens and text that are generated after one prompt.

    `text` only ever grows, and by whole characters, so it can be printed as it comes. It ends after
    `max_tokens`, or just before the delimiter, the tokenizer's EOS, an id in `stop_ids` or a string
    in `stops`. `seed` is the user's seed and the sample's number.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        max_tokens: int,
        seed: Sequence[int],
        stops: Sequence[str] = (),
        *,
        stop_ids: Sequence[int] = (),
        prompt_text: str = "",
        is_reply: bool = False,
    ) -> None:
        self.prompt, self.prompt_text = list(prompt), prompt_text
        self.opening = "" if is_reply else prompt_text  # what is shown before `text`
        self.text = ""
        self.tokens: list[int] = []
        self.ended: Literal["stop", "length"] | None = None
        self.seed = seed[0]
        self.random = np.random.default_rng(seed)
        self._tokenizer, self._max_tokens, self._stops = tokenizer, max_tokens, stops
        self._end_tokens = {*end_tokens(tokenizer), *stop_ids}
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = ""  # text that is held back, since it may be the start of a stop string

    def add(self, token: int) -> None:
        """Add a token, and move all text that is now certain into `text`."""
        self.tokens.append(token)
        if token in self._end_tokens:
            self.ended = "stop"
        else:
            # The bytes of an unfinished character stay in the decoder, and are dropped at the end.
            self._pending += self._utf8.decode(self._bytes_of(token))
            stop_starts = [self._pending.find(s) for s in self._stops if s in self._pending]
            if stop_starts:
                self.ended = "stop"
                self._pending = self._pending[: min(stop_starts)]
            elif len(self.tokens) == self._max_tokens:
                self.ended = "length"
        certain = len(self._pending) if self.ended else self._start_of_possible_stop()
        self.text += self._pending[:certain]
        self._pending = self._pending[certain:]

    def _bytes_of(self, token: int) -> bytes:
        # At the start of a document, SentencePiece's leading space is not part of the text.
        if len(self.prompt) == len(self.tokens) == 1:
            return self._tokenizer.decode_bytes([token])
        return self._tokenizer.token_bytes(token)

    def _start_of_possible_stop(self) -> int:
        for start in range(len(self._pending)):
            if any(stop.startswith(self._pending[start:]) for stop in self._stops):
                return start
        return len(self._pending)


def start_completions(
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    samples: int,
    max_tokens: int,
    seed: int,
    stops: Sequence[str] = (),
    chat: ChatEncoder | None = None,
    system: str | None = None,
    stop_ids: Sequence[int] = (),
) -> list[Completion]:
    """Tokenize the prompts, and return an empty completion for each sample of each prompt.

    With `chat`, a prompt is a user's message. Otherwise it starts a document, after the delimiter.
    """
    if chat:
        first = [] if system is None else [{"role": "system", "content": system}]
        encoded = [chat.prompt([*first, {"role": "user", "content": text}]) for text in prompts]
        stops = [*stops, *chat.stops]
    else:
        encoded = [np.insert(tokenizer.encode(text), 0, tokenizer.delimiter) for text in prompts]
    return [
        Completion(
            tokenizer,
            tokens.tolist(),
            max_tokens,
            seed=[seed, number],
            stops=stops,
            stop_ids=stop_ids,
            prompt_text=text,
            is_reply=chat is not None,
        )
        for text, tokens in zip(prompts, encoded, strict=True)
        for number in range(samples)
    ]


def end_tokens(tokenizer: Tokenizer) -> list[int]:
    """Return the ids that end a document.

    A model that shardmill trained ends one with the delimiter, but Meta's Llama uses its EOS.
    """
    eos = tokenizer.special_tokens.get(tokenizer.eos_token or "", tokenizer.delimiter)
    return list(dict.fromkeys([tokenizer.delimiter, eos]))


def complete(
    model: nn.Module,
    completions: Sequence[Completion],
    sampling: Sampling,
    max_seq_len: int,
    vocab_size: int,
) -> Iterator[None]:
    """Add one token to each unfinished completion and yield, again and again until all have ended.

    The model sees at most `max_seq_len` tokens. Ids of `vocab_size` and above only pad its
    embedding, and are never chosen.
    """
    running = list(completions)
    decoder = Decoder(model, [completion.prompt for completion in running], max_seq_len)
    while running:
        logits = decoder.logits()[:, :vocab_size]
        if not logits.isfinite().all():
            raise ShardmillError(
                "the model's logits are not finite: "
                f"try {named('precision', 'fp32')}, or an earlier checkpoint"
            )
        # Each completion has its own generator, so a seed gives the same draws in any batch and
        # on any device.
        draws = torch.from_numpy(np.array([completion.random.random() for completion in running]))
        tokens = sampling.choose(logits, draws.to(logits.device)).tolist()
        decoder.append(tokens)
        for completion, token in zip(running, tokens, strict=True):
            completion.add(token)
        unfinished = [row for row, completion in enumerate(running) if not completion.ended]
        if len(unfinished) < len(running):
            decoder.keep(unfinished)
            running = [running[row] for row in unfinished]
        yield
