"""How likely a model finds an ending, by the rules of lm-evaluation-harness."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from shardmill.model.device import without_cudnn_attention
from shardmill.model.gpt import GPT
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.analysis import load_tokenizers


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    scored: int  # how many of the last tokens are the ending
    is_cut: bool


@dataclass(frozen=True)
class Likelihood:
    log_probability: float
    is_greedy: bool  # every token of the ending is the model's first choice


def encode_requests(
    tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]], reach: int
) -> list[Request]:
    """Tokenize each (context, ending) as one text, and cut it from the left to fit `reach`."""
    opening = _opening(tokenizer)
    # White space at the end of a context belongs to the ending's first word.
    contexts = tokenizer.encode_batch([context.rstrip() for context, _ in pairs])
    wholes = tokenizer.encode_batch([context + ending for context, ending in pairs])
    requests = []
    for index in range(len(pairs)):
        context = contexts[index].tolist()
        ending = wholes[index][len(context) :].tolist()
        tokens = (opening + context or [tokenizer.delimiter]) + ending
        kept = tokens[-(reach + 1) :]  # the last one is only a target
        requests.append(Request(kept, min(len(ending), reach), is_cut=len(kept) < len(tokens)))
    return requests


@torch.no_grad()
def score_requests(
    model: GPT, requests: Sequence[Request], tokens_per_batch: int, advance: Callable[[int], None]
) -> list[Likelihood]:
    """`advance` hears how many requests each batch held."""
    # Longest first: little is padding, and a lack of memory shows at once.
    order = sorted(range(len(requests)), key=lambda index: -len(requests[index].tokens))
    results: dict[int, Likelihood] = {}
    while (done := len(results)) < len(order):
        rows = max(tokens_per_batch // len(requests[order[done]].tokens), 1)
        batch = order[done : done + rows]
        results.update(zip(batch, _score_batch(model, [requests[i] for i in batch]), strict=True))
        advance(len(batch))
    return [results[index] for index in range(len(requests))]


def _score_batch(model: GPT, requests: list[Request]) -> list[Likelihood]:
    # Padding on the right needs no mask, since no token looks ahead.
    width = max(2, *(len(request.tokens) for request in requests))
    padded = [request.tokens + [0] * (width - len(request.tokens)) for request in requests]
    tokens = torch.tensor(padded, device=model.head_weight.device)
    with without_cudnn_attention():
        states = model(tokens[:, :-1])
    results = []
    for request, row, hidden in zip(requests, tokens, states, strict=True):
        ending = slice(len(request.tokens) - 1 - request.scored, len(request.tokens) - 1)
        logits, targets = model.logits(hidden[ending]), row[1:][ending]
        log_probability = logits.log_softmax(dim=1).gather(1, targets[:, None]).sum()
        results.append(Likelihood(log_probability.item(), torch.equal(logits.argmax(1), targets)))
    return results


def _opening(tokenizer: Tokenizer) -> list[int]:
    """What transformers puts before a text with this tokenizer: Llama's BOS; nothing for GPT-2."""
    reference = load_tokenizers(tokenizer.files()["tokenizer.json"], tokenizer.name)
    reference.no_padding()
    encoding = reference.encode("a")
    added = encoding.special_tokens_mask
    return encoding.ids[: added.index(0)] if 0 in added else []
