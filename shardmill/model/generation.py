"""Generating text: sampling, a cache of keys and values, and tokens turned into text."""

import codecs
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardmill.checks import as_count, as_number
from shardmill.errors import ShardmillError, named
from shardmill.model.device import without_cudnn_attention
from shardmill.model.fused_loss import can_fuse
from shardmill.model.hf.transformers_class import is_transformers
from shardmill.model.objective import logits_at
from shardmill.model.weights import is_stock
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.chat import ChatEncoder


@dataclass(frozen=True)
class Sampling:
    """The steps apply in this order, as in transformers. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def checked(cls, temperature: Any, top_k: Any, top_p: Any, min_p: Any) -> "Sampling":
        return cls(
            as_number("temperature", temperature, zero=True),
            None if top_k is None else as_count("top_k", top_k),
            as_number("top_p", top_p, most=1),
            as_number("min_p", min_p, zero=True, most=1),
        )

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        """A token for each row of `logits`, given one uniform draw from [0, 1) for each."""
        if self.temperature == 0:
            return logits.argmax(dim=1)
        cumulative = self.weights(logits).cumsum(dim=1)
        # In (0, total], so that a token of weight zero is never hit, at either end.
        thresholds = (1 - draws[:, None]) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, thresholds)[:, 0]

    def weights(self, logits: Tensor) -> Tensor:
        """Each token's probability relative to the likeliest's, or 0 where it is ruled out."""
        logits = logits.double()  # a running sum over a whole vocabulary loses the tail in fp32
        weights = ((logits - logits.amax(dim=1, keepdim=True)) / self.temperature).exp()
        if self.top_k is not None and self.top_k < weights.shape[1]:
            weights = weights.where(logits >= logits.topk(self.top_k).values[:, -1:], 0)
        if self.top_p < 1:
            ranked, order = weights.sort(dim=1, descending=True, stable=True)
            needed = ranked.cumsum(dim=1) - ranked < self.top_p * ranked.sum(dim=1, keepdim=True)
            weights = weights.scatter(1, order, ranked.where(needed, 0))
        return weights.where(weights >= self.min_p, 0)


class KVCache:
    """Each layer's keys and values, in buffers that double when they are full."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # (2, B, H, capacity, D)
        self._lengths: dict[int, int] = {}

    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        rows, heads, added, size = k.shape
        start, buffer = self._lengths.get(layer, 0), self._buffers.get(layer)
        stop = self._lengths[layer] = start + added
        if buffer is None or stop > buffer.shape[3]:
            grown = k.new_empty(2, rows, heads, 2 * stop, size)
            if buffer is not None:
                grown[:, :, :, :start] = buffer[:, :, :, :start]
            buffer = self._buffers[layer] = grown
        keys, values = buffer[:, :, :, :stop]
        keys[:, :, start:], values[:, :, start:] = k, v
        return keys, values

    def keep(self, rows: list[int]) -> None:
        self._buffers = {layer: buffer[:, rows] for layer, buffer in self._buffers.items()}


def window_start(length: int, max_seq_len: int) -> int:
    """The first token that the model sees of a text of `length` tokens.

    Cached keys depend on all that came before them, so each move of the window means reading it
    afresh. It therefore moves in hops, a quarter of its width at a time.
    """
    hop = max(max_seq_len // 4, 1)
    return max(-((max_seq_len - length) // hop), 0) * hop


class Decoder:
    """Texts that grow in step. What a row predicts does not depend on the others."""

    def __init__(self, model: Any, prompts: Sequence[Sequence[int]], max_seq_len: int) -> None:
        self._model, self._max_seq_len = model, max_seq_len
        self._device = next(model.parameters()).device
        self._is_ours = can_fuse(model) and is_stock(model)
        self._arguments = inspect.signature(model.forward).parameters
        self._has_cache = self._is_ours or (
            is_transformers(model) and "past_key_values" in self._arguments
        )
        self._texts = [list(prompt) for prompt in prompts]
        self._starts: list[int] = []  # of the windows in the cache
        self._padding: list[int] = []  # columns of the cache before each row's window
        self._cache: Any = None

    @torch.no_grad()
    def logits(self) -> Tensor:
        """The logits of each row's next token, (B, V). Call it once before each `append`."""
        starts = [window_start(len(text), self._max_seq_len) for text in self._texts]
        windows = [text[start:] for text, start in zip(self._texts, starts, strict=True)]
        if not self._has_cache:  # any other model reads the whole window again
            return torch.cat(list(logits_at(self._model, windows, [1] * len(windows))))
        if self._cache is not None and starts == self._starts:
            columns = self._padding[0] + len(windows[0])
            tokens = [window[-1:] for window in windows]
        else:
            columns = max(map(len, windows))
            self._starts, self._cache = starts, KVCache() if self._is_ours else None
            self._padding = [columns - len(window) for window in windows]
            tokens = [[0] * (columns - len(window)) + window for window in windows]
        keys = torch.arange(columns, device=self._device)
        padding = torch.tensor(self._padding, device=self._device)[:, None]
        read = self._read if self._is_ours else self._read_with_transformers
        with without_cudnn_attention():
            return read(torch.tensor(tokens, device=self._device), keys, padding)

    def append(self, tokens: Sequence[int]) -> None:
        for text, token in zip(self._texts, tokens, strict=True):
            text.append(token)

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows only."""
        self._texts = [self._texts[row] for row in rows]
        if self._is_ours:
            self._starts = [self._starts[row] for row in rows]
            self._padding = [self._padding[row] for row in rows]
            self._cache.keep(rows)
        else:  # not every cache of transformers can drop a row
            self._cache = None

    def _read(self, tokens: Tensor, keys: Tensor, padding: Tensor) -> Tensor:
        """The logits after `tokens`, which fill the last of the cache's columns, `keys`."""
        queries, mask = keys[-tokens.shape[1] :], None
        if any(self._padding):
            # Padding looks at itself: a query that may look nowhere can give NaN.
            first = torch.minimum(padding, queries)[:, None, :, None]
            mask = (first <= keys) & (keys <= queries[:, None])
        positions = (queries - padding).clamp(min=0)
        hidden = self._model.hidden_states(tokens, positions, mask, self._cache)
        return self._model.logits(hidden[:, -1])

    def _read_with_transformers(self, tokens: Tensor, keys: Tensor, padding: Tensor) -> Tensor:
        offered = {
            "attention_mask": (keys >= padding).long(),
            "position_ids": (keys[-tokens.shape[1] :] - padding).clamp(min=0),
            "past_key_values": self._cache,
            "use_cache": True,
            "logits_to_keep": 1,
        }
        output = self._model(tokens, **{n: v for n, v in offered.items() if n in self._arguments})
        self._cache = output.get("past_key_values")
        return output.logits[:, -1].float()


class Completion:
    """What follows one prompt. `text` only ever grows, and by whole characters.

    It ends after `max_tokens`, or before the delimiter, the tokenizer's EOS, any of `stop_ids` or
    any of the texts `stops`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        max_tokens: int,
        seed: Sequence[int],
        stops: Sequence[str] = (),
        prompt_text: str = "",
        stop_ids: Sequence[int] = (),
        is_reply: bool = False,
    ) -> None:
        self.prompt, self.prompt_text, self.text, self.seed = list(prompt), prompt_text, "", seed[0]
        self.opening = "" if is_reply else prompt_text  # what is shown before `text`
        self.tokens: list[int] = []
        self.ended: str | None = None  # "stop" or "length"
        self.random = np.random.default_rng(seed)
        self._tokenizer, self._max_tokens, self._stops = tokenizer, max_tokens, stops
        self._end_tokens = {*end_tokens(tokenizer), *stop_ids}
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


def start_completions(
    tokenizer: Tokenizer,
    prompts: list[str],
    samples: int,
    max_tokens: int,
    seed: int,
    stops: list[str],
    chat: ChatEncoder | None = None,
    system: str | None = None,
    stop_ids: Sequence[int] = (),
) -> list[Completion]:
    """An empty completion for each sample of each prompt."""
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
            [seed, number],
            stops,
            text,
            stop_ids,
            bool(chat),
        )
        for text, tokens in zip(prompts, encoded, strict=True)
        for number in range(samples)
    ]


def end_tokens(tokenizer: Tokenizer) -> list[int]:
    """A model trained here ends a document with the delimiter; Meta's Llama does with its EOS."""
    eos = tokenizer.special_tokens.get(tokenizer.eos_token or "", tokenizer.delimiter)
    return list(dict.fromkeys([tokenizer.delimiter, eos]))


def complete(
    model: nn.Module,
    completions: Sequence[Completion],
    sampling: Sampling,
    max_seq_len: int,
    vocab_size: int,
) -> Iterator[None]:
    """Add a token to each unfinished completion, and yield, until all have ended.

    The model sees at most `max_seq_len` tokens. Ids from `vocab_size` on only pad its embedding.
    """
    running = list(completions)
    decoder = Decoder(model, [completion.prompt for completion in running], max_seq_len)
    while running:
        logits = decoder.logits()[:, :vocab_size]
        if not logits.isfinite().all():
            raise ShardmillError(
                f"the model's scores are not finite: try {named('precision', 'fp32')}, or an "
                "earlier checkpoint"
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
