"""How likely a model finds an ending, by the rules of lm-evaluation-harness."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from shardmill.console import Progress, plural, say
from shardmill.evals.tasks import EvalTask, Likelihood
from shardmill.model.device import Device
from shardmill.model.objective import logits_at
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.analysis import load_tokenizers


class TokenizedPair(NamedTuple):
    tokens: list[int]
    scored: int  # how many of the last tokens are the ending


class TokenizedTask:
    """A task's texts in batches, which may be scored in any order and on any rank."""

    def __init__(
        self, task: EvalTask, tokenizer: Tokenizer, max_seq_len: int, batch_tokens: int
    ) -> None:
        pairs = list(_encode(tokenizer, task.pairs()))
        most = max_seq_len + 1  # the last is only a target
        self._task, self.note = task, None
        if cut := sum(len(pair.tokens) > most for pair in pairs):
            self.note = (
                f"{task.title}: {cut:,} of {plural(len(pairs), 'text')} cut from the left, "
                f"since the model reads {max_seq_len:,} tokens"
            )
        self._pairs = pairs = [TokenizedPair(ids[-most:], min(n, max_seq_len)) for ids, n in pairs]
        # Longest first: little is padding, and a lack of memory shows at once.
        order, done = sorted(range(len(pairs)), key=lambda index: -len(pairs[index].tokens)), 0
        self.batches: list[list[int]] = []
        while done < len(order):
            size = max(batch_tokens // len(pairs[order[done]].tokens), 1)
            self.batches.append(order[done : (done := done + size)])

    def score(self, model: nn.Module, batch: list[int]) -> dict[int, Likelihood]:
        return dict(zip(batch, _score_batch(model, [self._pairs[i] for i in batch]), strict=True))

    def metrics(self, found: dict[int, Likelihood]) -> dict[str, float]:
        likelihoods = [found[index] for index in range(len(self._pairs))]
        return self._task.metrics(likelihoods) | {"examples": len(self._task.examples)}


def usual_batch_tokens(device: Device) -> int:
    return 16_384 if device.is_cuda else 2_048


def score_task(
    task: EvalTask, model: nn.Module, tokenizer: Tokenizer, max_seq_len: int, batch_tokens: int
) -> dict[str, float]:
    tokenized = TokenizedTask(task, tokenizer, max_seq_len, batch_tokens)
    found: dict[int, Likelihood] = {}
    if tokenized.note:
        say(tokenized.note)
    with Progress(task.title, sum(map(len, tokenized.batches)), "endings") as progress:
        for batch in tokenized.batches:
            found |= tokenized.score(model, batch)
            progress.advance(len(batch))
    return tokenized.metrics(found)


def _encode(tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]]) -> Iterator[TokenizedPair]:
    """Tokenize each (context, ending) as one text."""
    bos = _bos(tokenizer)
    # White space at the end of a context belongs to the ending's first word.
    contexts = tokenizer.encode_batch([context.rstrip() for context, _ in pairs])
    texts = tokenizer.encode_batch([context + ending for context, ending in pairs])
    for index in range(len(pairs)):
        context = contexts[index].tolist()
        ending = texts[index][len(context) :].tolist()
        yield TokenizedPair((bos + context or [tokenizer.delimiter]) + ending, len(ending))


def _score_batch(model: nn.Module, requests: list[TokenizedPair]) -> list[Likelihood]:
    inputs, counts = [each.tokens[:-1] for each in requests], [each.scored for each in requests]
    results = []
    for request, logits in zip(requests, logits_at(model, inputs, counts), strict=True):
        ending = request.tokens[len(request.tokens) - request.scored :]
        targets = torch.tensor(ending, dtype=torch.int64, device=logits.device)
        log_probability = logits.log_softmax(dim=1).gather(1, targets[:, None]).sum()
        results.append(Likelihood(log_probability.item(), torch.equal(logits.argmax(1), targets)))
    return results


def _bos(tokenizer: Tokenizer) -> list[int]:
    """What transformers puts before a text with this tokenizer: Llama's BOS; nothing for GPT-2."""
    reference = load_tokenizers(tokenizer.files()["tokenizer.json"], tokenizer.name)
    reference.no_padding()
    encoding = reference.encode("a")
    added = encoding.special_tokens_mask
    return encoding.ids[: added.index(0)] if 0 in added else []
