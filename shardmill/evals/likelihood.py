"""Measures how likely a model finds each ending of a task, in batches that ranks can share."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from shardmill.console import Progress, plural, say
from shardmill.evals.endings import TokenizedPair, common_prefix_length, tokenize_task
from shardmill.evals.shared_prefix import Group, PrefixSharing, plan_batches
from shardmill.evals.tasks import EvalTask, ExampleResult, task_scores
from shardmill.evals.tasks.scores import Likelihood, judge
from shardmill.model.device import Device
from shardmill.model.hf.base import Base
from shardmill.tokenizer import Tokenizer


class WindowScore(NamedTuple):
    log_probabilities: list[float]  # of each scored token
    is_greedy: bool  # each of them is the model's first choice


class _Window(NamedTuple):
    """As much of a text as the model reads at once."""

    tokens: np.ndarray
    scored: int  # how many of the last tokens are scored
    start: int  # how many tokens of the text were cut from its left


class TokenizedTask:
    """A task's texts as tokens, in batches that may be scored in any order and on any rank.

    `note` is a line for the user, if any text was too long.
    """

    def __init__(
        self,
        task: EvalTask,
        tokenizer: Tokenizer,
        max_seq_len: int,
        batch_tokens: int,
        base: Base | None = None,
    ) -> None:
        self._task, self._batch_tokens = task, batch_tokens
        self._windows: list[_Window] = []
        self._examples: list[list[tuple[TokenizedPair, range]]] = []  # each pair, and its windows
        self._groups: list[Group] = []
        self._served: list[list[list[int]]] = []  # by group and text, the windows that it serves
        # A text's last token is only a target, so it need not fit. nanochat counts it all the same.
        width = max(max_seq_len - 1, 1) if task.scoring == "core" else max_seq_len
        for pairs in tokenize_task(task, tokenizer, base):
            self._add_example(pairs, width)
        self.batches = plan_batches(self._groups, batch_tokens)

        lengths = [len(pair.tokens) for example in self._examples for pair, _ in example]
        self.note = None
        if too_long := sum(length > width + 1 for length in lengths):
            self.note = (
                f"{task.name}: {too_long:,} of {plural(len(lengths), 'text')} cut from the left, "
                f"since the model reads {max_seq_len:,} tokens"
            )

    @property
    def window_count(self) -> int:
        return len(self._windows)

    def score(self, model: PrefixSharing, batch: list[int]) -> dict[int, WindowScore]:
        """Score one of `batches`. Return the score of each of its windows, by index."""
        all_logits = model.logits([self._groups[index] for index in batch], self._batch_tokens)
        served = (windows for index in batch for windows in self._served[index])
        scores = {}
        for windows, logits in zip(served, all_logits, strict=True):
            log_probabilities, first_choices = logits.log_softmax(1), logits.argmax(1).tolist()
            for index in windows:
                tokens, scored, _ = self._windows[index]
                targets = tokens[len(tokens) - scored :].tolist()
                own = log_probabilities[range(scored), targets].tolist()
                scores[index] = WindowScore(own, first_choices == targets)
        return scores

    def results(self, scores: Mapping[int, WindowScore]) -> list[ExampleResult]:
        """Return each example's result, given what `score` returned for all batches."""
        results = []
        for index, example in enumerate(self._examples):
            likelihoods = [_likelihood(pair, [scores[n] for n in own]) for pair, own in example]
            results.append(judge(self._task, index, likelihoods))
        return results

    def metrics(self, scores: Mapping[int, WindowScore]) -> dict[str, Any]:
        """Return the task's scores, given what `score` returned for all batches."""
        return task_scores(self._task, self.results(scores))

    def _add_example(self, pairs: list[TokenizedPair], width: int) -> None:
        """Cut the pairs into windows, and group those that begin at the same token.

        Windows that differ only in their last token are served by one text, as with A, B, C and D.
        """
        self._examples.append([])
        by_start: dict[int, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
        for pair in pairs:
            first = len(self._windows)
            for window in _windows(pair, width):
                text = window.tokens[:-1].tobytes(), window.scored
                by_start[window.start][text].append(len(self._windows))
                self._windows.append(window)
            self._examples[-1].append((pair, range(first, len(self._windows))))
        for by_text in by_start.values():
            self._served.append(list(by_text.values()))
            self._groups.append(_group([self._windows[same[0]] for same in by_text.values()]))


def default_batch_tokens(device: Device) -> int:
    """Return how many tokens to score in one forward pass, unless the user says."""
    return 16_384 if device.is_cuda else 2_048


def score_examples(
    task: EvalTask,
    model: nn.Module,
    tokenizer: Tokenizer,
    max_seq_len: int,
    batch_tokens: int,
    base: Base | None = None,
) -> list[ExampleResult]:
    """Score a whole task in this process, with a progress bar. Return each example's result."""
    tokenized = TokenizedTask(task, tokenizer, max_seq_len, batch_tokens, base)
    if tokenized.note:
        say(tokenized.note)
    sharing, scores = PrefixSharing(model), dict[int, WindowScore]()
    with Progress(task.name, tokenized.window_count, "endings") as progress:
        for batch in tokenized.batches:
            scores |= (new := tokenized.score(sharing, batch))
            progress.advance(len(new))
    return tokenized.results(scores)


def _windows(pair: TokenizedPair, width: int) -> Iterator[_Window]:
    """Cut a text from the left until the model can read it.

    That gives one window, unless the ending itself is too long and must be scored in parts.
    """
    first_scored = len(pair.tokens) - max(pair.ending, pair.ranked)
    for stop in reversed(range(len(pair.tokens), first_scored, -width)):
        start = max(stop - width - 1, 0)
        yield _Window(pair.tokens[start:stop], min(stop - first_scored, width), start)


def _group(windows: list[_Window]) -> Group:
    texts = [window.tokens[:-1] for window in windows]
    unscored = [text[: len(text) - it.scored] for text, it in zip(texts, windows, strict=True)]
    shared = common_prefix_length(unscored) if len(texts) > 1 else 0
    return Group(texts, [window.scored for window in windows], shared)


def _likelihood(pair: TokenizedPair, windows: list[WindowScore]) -> Likelihood:
    by_token = [value for window in windows for value in window.log_probabilities]
    return Likelihood(
        log_probability=sum(by_token[len(by_token) - pair.ranked :]),
        tokens=pair.ranked,
        ending_log_probability=sum(by_token[len(by_token) - pair.ending :]),
        is_greedy=all(window.is_greedy for window in windows),
        context_characters=pair.context_characters,
    )
