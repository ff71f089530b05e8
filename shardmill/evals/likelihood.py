"""How likely a model finds an ending, by the rules of lm-evaluation-harness."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from shardmill.evals.tasks import EvalTask, Likelihood
from shardmill.io.console import Progress, plural, say
from shardmill.model.objective import logits_at
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.analysis import load_tokenizers


class TokenizedPair(NamedTuple):
    tokens: list[int]
    scored: int  # how many of the last tokens are the ending


def score_task(
    task: EvalTask, model: nn.Module, tokenizer: Tokenizer, max_seq_len: int, batch_tokens: int
) -> dict[str, float]:
    requests, most = list(_encode(tokenizer, task.pairs())), max_seq_len + 1  # one is only a target
    if cut := sum(len(request.tokens) > most for request in requests):
        say(
            f"{task.title}: {cut:,} of {plural(len(requests), 'text')} cut from the left, "
            f"since the model reads {max_seq_len:,} tokens"
        )
    requests = [
        TokenizedPair(tokens[-most:], min(scored, max_seq_len)) for tokens, scored in requests
    ]
    # Longest first: little is padding, and a lack of memory shows at once.
    order = sorted(range(len(requests)), key=lambda index: -len(requests[index].tokens))
    found: dict[int, Likelihood] = {}
    with Progress(task.title, len(requests), "endings") as progress:
        while (done := len(found)) < len(order):
            batch = order[done : done + max(batch_tokens // len(requests[order[done]].tokens), 1)]
            found.update(zip(batch, _score_batch(model, [requests[i] for i in batch]), strict=True))
            progress.advance(len(batch))
    likelihoods = [found[index] for index in sorted(found)]
    return task.metrics(likelihoods) | {"examples": len(task.examples)}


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
