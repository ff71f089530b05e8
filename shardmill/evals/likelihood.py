"""How likely a model finds an ending, by the rules of lm-evaluation-harness.

They differ from its rules only where those would leave a part of the ending unscored.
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
from shardmill.tokenizer.analysis import load_tokenizers


class TokenizedPair(NamedTuple):
    tokens: list[int]
    scored: int  # how many of the last tokens are the ending
    context_characters: int = 0  # in those tokens


class TokenizedTask:
    """A task's texts in batches, which may be scored in any order and on any rank."""

    def __init__(
        self,
        task: EvalTask,
        tokenizer: Tokenizer,
        max_seq_len: int,
        batch_tokens: int,
        base: Base | None = None,
    ) -> None:
        pairs = list(_encode(tokenizer, task, _bos(tokenizer, base)))
        most = max_seq_len + 1  # the last is only a target
        self._task, self.note = task, None
        if cut := sum(len(pair.tokens) > most for pair in pairs):
            self.note = (
                f"{task.title}: {cut:,} of {plural(len(pairs), 'text')} cut from the left, "
                f"since the model reads {max_seq_len:,} tokens"
            )
        windows = [_windows(pair, max_seq_len) for pair in pairs]
        self._window_counts = list(map(len, windows))
        self._pairs = pairs = [window for each in windows for window in each]
        # Longest first: little is padding, and a lack of memory shows at once.
        order, done = sorted(range(len(pairs)), key=lambda index: -len(pairs[index].tokens)), 0
        self.batches: list[list[int]] = []
        while done < len(order):
            size = max(batch_tokens // len(pairs[order[done]].tokens), 1)
            self.batches.append(order[done : (done := done + size)])

    def score(self, model: nn.Module, batch: list[int]) -> dict[int, Likelihood]:
        return dict(zip(batch, _score_batch(model, [self._pairs[i] for i in batch]), strict=True))

    def metrics(self, found: dict[int, Likelihood]) -> dict[str, float]:
        parts = (found[index] for index in range(len(self._pairs)))
        likelihoods = [reduce(Likelihood.plus, islice(parts, n)) for n in self._window_counts]
        return self._task.metrics(likelihoods) | {"examples": len(self._task.examples)}


def usual_batch_tokens(device: Device) -> int:
    return 16_384 if device.is_cuda else 2_048


def score_task(
    task: EvalTask,
    model: nn.Module,
    tokenizer: Tokenizer,
    max_seq_len: int,
    batch_tokens: int,
    base: Base | None = None,
) -> dict[str, float]:
    tokenized = TokenizedTask(task, tokenizer, max_seq_len, batch_tokens, base)
    found: dict[int, Likelihood] = {}
    if tokenized.note:
        say(tokenized.note)
    with Progress(task.title, sum(map(len, tokenized.batches)), "endings") as progress:
        for batch in tokenized.batches:
            found |= tokenized.score(model, batch)
            progress.advance(len(batch))
    return tokenized.metrics(found)


def _encode(tokenizer: Tokenizer, task: EvalTask, bos: list[int]) -> Iterator[TokenizedPair]:
    """Tokenize each context and ending as one text, and find where the ending begins.

    A token may hold the end of the context too. Then all endings of that example are scored from
    the last token boundary that they share with the context, so that each pays for the same text.
    """
    pairs = task.pairs()
    # White space at the end of a context belongs to the ending's first word.
    contexts = tokenizer.encode_batch([example.context.rstrip() for example in task.examples])
    texts = tokenizer.encode_batch([context + ending for context, ending in pairs])
    remaining = ((texts[index].tolist(), pair) for index, pair in enumerate(pairs))
    for number, example in enumerate(task.examples):
        context, choices = contexts[number].tolist(), list(islice(remaining, len(example.choices)))
        start, characters = len(context), 0
        if not all(_splits_at_the_join(tokenizer, context, *choice) for choice in choices):
            start = min(_shared_start(context, text) for text, _ in choices)
            characters = len(_spelling(tokenizer, context[start:]).strip())
        before = bos + context[:start] or [tokenizer.delimiter]
        for text, _ in choices:
            yield TokenizedPair(before + text[start:], len(text) - start, characters)


def _splits_at_the_join(
    tokenizer: Tokenizer, context: list[int], text: list[int], pair: tuple[str, str]
) -> bool:
    """Whether the text's tokens past the length of the context are the ending, and all of it."""
    if not (rest := text[len(context) :]):
        return False
    if text[: len(context)] == context:
        return True
    # Llama-3 and Qwen join a line end to the full stop before it, which leaves the ending whole.
    before, ending = pair
    spelling, gap = _spelling(tokenizer, rest), before[len(before.rstrip()) :]
    is_whole = spelling.endswith(ending) and gap.endswith(spelling.removesuffix(ending))
    return is_whole and gap.startswith(("\n", "\r"))


def _shared_start(context: list[int], text: list[int]) -> int:
    """Count the tokens with which both begin, leaving at least one of the text to score."""
    pairs = enumerate(zip(context, text[:-1], strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(context), len(text[:-1])))


def _spelling(tokenizer: Tokenizer, tokens: list[int]) -> str:
    return b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")


def _windows(pair: TokenizedPair, max_seq_len: int) -> list[TokenizedPair]:
    """Cut a text from the left to what the model reads. A longer ending is scored in parts."""
    windows, first = [], len(pair.tokens) - pair.scored
    for stop in range(len(pair.tokens), first, -max_seq_len) or [first]:
        tokens = pair.tokens[max(stop - max_seq_len - 1, 0) : stop]
        windows.append(pair._replace(tokens=tokens, scored=min(stop - first, max_seq_len)))
    return windows


def _score_batch(model: nn.Module, requests: list[TokenizedPair]) -> list[Likelihood]:
    inputs, counts = [each.tokens[:-1] for each in requests], [each.scored for each in requests]
    results = []
    for request, logits in zip(requests, logits_at(model, inputs, counts), strict=True):
        ending = request.tokens[len(request.tokens) - request.scored :]
        targets = torch.tensor(ending, dtype=torch.int64, device=logits.device)
        log_probability = logits.log_softmax(dim=1).gather(1, targets[:, None]).sum()
        is_greedy = torch.equal(logits.argmax(1), targets)
        results.append(Likelihood(log_probability.item(), is_greedy, request.context_characters))
    return results


def _bos(tokenizer: Tokenizer, base: Base | None) -> list[int]:
    """What transformers puts before a text with this tokenizer: Llama's BOS; nothing for GPT-2.

    A fine-tune has its base's, whichever tokenizer of that vocabulary made its shards.
    """
    files = tokenizer_files(tokenizer, base, None, None)
    reference = load_tokenizers(files["tokenizer.json"], tokenizer.name)
    reference.no_padding()
    encoding = reference.encode("a")
    added = encoding.special_tokens_mask
    return encoding.ids[: added.index(0)] if 0 in added else []
