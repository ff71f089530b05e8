"""Measures how likely a model finds an ending after a context, as lm-evaluation-harness does.

The rules differ from the harness's only where it would leave part of the ending unscored.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import islice
from typing import NamedTuple

import torch
from torch import nn

from shardmill.console import Progress, plural, say
from shardmill.evals.tasks import EvalTask, Likelihood
from shardmill.model.any_model import logits_at
from shardmill.model.device import Device
from shardmill.model.hf.base import Base
from shardmill.model.hf.export_tokenizer import tokenizer_files
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.analysis import load_with_tokenizers


class TokenizedPair(NamedTuple):
    """A context and one ending, as one list of tokens."""

    tokens: list[int]
    scored: int  # how many of the last tokens are scored
    context_characters: int = 0  # how many characters of the context those tokens hold too


class TokenizedTask:
    """A task's texts as tokens, in batches that may be scored in any order and on any rank.

    A *window* is as much of a text as the model reads at once, and each of `batches` lists the
    indices of some windows. `note` is a line for the user, if any text was too long.
    """

    def __init__(
        self,
        task: EvalTask,
        tokenizer: Tokenizer,
        max_seq_len: int,
        batch_tokens: int,
        base: Base | None = None,
    ) -> None:
        self._task = task
        pairs = list(_tokenize(task, tokenizer, _bos_tokens(tokenizer, base)))
        self.note = None
        # A text's last token is only a target, so it need not fit.
        if too_long := sum(len(pair.tokens) > max_seq_len + 1 for pair in pairs):
            self.note = (
                f"{task.title}: {too_long:,} of {plural(len(pairs), 'text')} cut from the left, "
                f"since the model reads {max_seq_len:,} tokens"
            )
        windows_by_pair = [_windows(pair, max_seq_len) for pair in pairs]
        self._window_counts = [len(windows) for windows in windows_by_pair]
        self._windows = [window for windows in windows_by_pair for window in windows]
        self.batches = _batches([len(window.tokens) for window in self._windows], batch_tokens)

    def score(self, model: nn.Module, batch: list[int]) -> dict[int, Likelihood]:
        """Score one of `batches`. Return the likelihood of each of its windows, by index."""
        likelihoods = _score_windows(model, [self._windows[index] for index in batch])
        return dict(zip(batch, likelihoods, strict=True))

    def metrics(self, by_window: dict[int, Likelihood]) -> dict[str, float]:
        """Return the task's scores, given the results of `score` for all batches."""
        in_order = (by_window[index] for index in range(len(self._windows)))
        by_pair = [reduce(Likelihood.plus, islice(in_order, n)) for n in self._window_counts]
        return self._task.metrics(by_pair) | {"examples": len(self._task.examples)}


def default_batch_tokens(device: Device) -> int:
    """Return how many tokens to score in one forward pass, unless the user says."""
    return 16_384 if device.is_cuda else 2_048


def score_task(
    task: EvalTask,
    model: nn.Module,
    tokenizer: Tokenizer,
    max_seq_len: int,
    batch_tokens: int,
    base: Base | None = None,
) -> dict[str, float]:
    """Score a whole task in this process, with a progress bar."""
    tokenized = TokenizedTask(task, tokenizer, max_seq_len, batch_tokens, base)
    if tokenized.note:
        say(tokenized.note)
    by_window: dict[int, Likelihood] = {}
    with Progress(task.title, sum(map(len, tokenized.batches)), "endings") as progress:
        for batch in tokenized.batches:
            by_window |= tokenized.score(model, batch)
            progress.advance(len(batch))
    return tokenized.metrics(by_window)


def _bos_tokens(tokenizer: Tokenizer, base: Base | None) -> list[int]:
    """Return the ids that transformers puts before a text: Llama's BOS, or nothing for GPT-2.

    A fine-tune follows its base, even if another tokenizer of that vocabulary made its shards.
    """
    files = tokenizer_files(tokenizer, base)
    reference = load_with_tokenizers(files["tokenizer.json"], tokenizer.name)
    reference.no_padding()
    encoding = reference.encode("a")
    is_special = encoding.special_tokens_mask
    return encoding.ids[: is_special.index(0)] if 0 in is_special else []


def _tokenize(task: EvalTask, tokenizer: Tokenizer, bos: list[int]) -> Iterator[TokenizedPair]:
    """Tokenize each context and ending as one text, and find the token where the ending begins.

    One token may hold both the end of the context and the start of an ending. All endings of that
    example are then scored from the last token boundary that they share with the context, so that
    each is charged for the same part of the context.
    """
    pairs = task.pairs()
    # White space at the end of a context belongs to the ending's first word.
    contexts = tokenizer.encode_batch([example.context.rstrip() for example in task.examples])
    texts = tokenizer.encode_batch([context + ending for context, ending in pairs])
    remaining = ((texts[index].tolist(), pair) for index, pair in enumerate(pairs))
    for number, example in enumerate(task.examples):
        context = contexts[number].tolist()
        choices = list(islice(remaining, len(example.choices)))
        if all(_ending_is_separate(tokenizer, context, text, pair) for text, pair in choices):
            start, characters = len(context), 0
        else:
            start = min(_common_prefix_length(context, text) for text, _ in choices)
            characters = len(_text_of(tokenizer, context[start:]).strip())
        # The first scored token needs at least one token before it.
        prefix = (bos + context[:start]) or [tokenizer.delimiter]
        for text, _ in choices:
            yield TokenizedPair(prefix + text[start:], len(text) - start, characters)


def _ending_is_separate(
    tokenizer: Tokenizer, context: list[int], text: list[int], pair: tuple[str, str]
) -> bool:
    """Whether the tokens of `text` after the first `len(context)` hold exactly the ending."""
    rest = text[len(context) :]
    if not rest:
        return False
    if text[: len(context)] == context:
        return True
    # Llama 3 and Qwen merge a newline into the full stop before it. That changes the context's
    # last token, but the ending still has tokens of its own.
    context_text, ending = pair
    white_space = context_text[len(context_text.rstrip()) :]
    rest_text = _text_of(tokenizer, rest)
    return (
        white_space.startswith(("\n", "\r"))
        and rest_text.endswith(ending)
        and white_space.endswith(rest_text.removesuffix(ending))
    )


def _common_prefix_length(context: list[int], text: list[int]) -> int:
    """Count the tokens with which both begin, leaving at least one of `text` to score."""
    length = 0
    while length < min(len(context), len(text) - 1) and context[length] == text[length]:
        length += 1
    return length


def _text_of(tokenizer: Tokenizer, tokens: list[int]) -> str:
    return b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")


def _windows(pair: TokenizedPair, max_seq_len: int) -> list[TokenizedPair]:
    """Cut a text from the left until the model can read it.

    That gives one window, unless the ending itself is too long and must be scored in parts.
    """
    first_scored = len(pair.tokens) - pair.scored
    stops = range(len(pair.tokens), first_scored, -max_seq_len) if pair.scored else [first_scored]
    windows = []
    for stop in stops:
        tokens = pair.tokens[max(stop - max_seq_len - 1, 0) : stop]
        windows.append(pair._replace(tokens=tokens, scored=min(stop - first_scored, max_seq_len)))
    return windows


def _batches(lengths: list[int], batch_tokens: int) -> list[list[int]]:
    """Group the indices of `lengths` into batches of at most `batch_tokens`, with padding.

    The longest come first, so there is little padding, and a lack of memory shows at once.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    batches, start = [], 0
    while start < len(order):
        size = max(batch_tokens // lengths[order[start]], 1)
        batches.append(order[start : start + size])
        start += size
    return batches


def _score_windows(model: nn.Module, windows: list[TokenizedPair]) -> list[Likelihood]:
    inputs = [window.tokens[:-1] for window in windows]
    counts = [window.scored for window in windows]
    results = []
    for window, logits in zip(windows, logits_at(model, inputs, counts), strict=True):
        ending = window.tokens[len(window.tokens) - window.scored :]
        targets = torch.tensor(ending, dtype=torch.int64, device=logits.device)
        log_probability = logits.log_softmax(dim=1).gather(1, targets[:, None]).sum()
        is_greedy = torch.equal(logits.argmax(1), targets)
        results.append(Likelihood(log_probability.item(), is_greedy, window.context_characters))
    return results
