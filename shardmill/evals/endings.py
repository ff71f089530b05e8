"""Tokenizes a task's prompts and endings, and finds the tokens by which each is scored.

The rules differ from the harness's and nanochat's only where one token spans a prompt's end.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from shardmill.evals.tasks import EvalTask
from shardmill.model.hf.base import Base
from shardmill.model.hf.export_tokenizer import tokenizer_files
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.analysis import load_with_tokenizers

_EXAMPLES_AT_ONCE = 256  # with shots, all of a task's texts together may take a gigabyte


class TokenizedPair(NamedTuple):
    """A prompt and one ending, as one array of tokens."""

    tokens: np.ndarray
    ending: int  # how many of the last tokens hold the ending
    ranked: int  # how many of the last tokens rank it among the alternatives
    context_characters: int = 0  # how many characters of the prompt the ending's tokens hold too


class _Encoded(NamedTuple):
    prompt: str
    ending: str
    prompt_tokens: np.ndarray  # without the white space at its end, which belongs to the ending
    tokens: np.ndarray  # of both, as one text


def tokenize_task(
    task: EvalTask, tokenizer: Tokenizer, base: Base | None
) -> Iterator[list[TokenizedPair]]:
    """Yield the pairs of each example."""
    bos = _bos_tokens(tokenizer, base)
    for example, pairs in zip(task.examples, _encode(task, tokenizer), strict=True):
        if task.scoring == "core":
            # A model that was trained from scratch knows only the delimiter as a text's start.
            yield _as_core(pairs, example.kind, bos if base and bos else [tokenizer.delimiter])
        else:
            by_prompt = (list(same) for _, same in groupby(pairs, lambda pair: pair.prompt))
            yield [pair for same in by_prompt for pair in _as_harness(same, tokenizer, bos)]


def common_prefix_length(texts: Sequence[np.ndarray]) -> int:
    """Count the tokens with which all of the texts begin."""
    length = min(map(len, texts))
    for text in texts[1:]:
        differing = np.flatnonzero(text[:length] != texts[0][:length])
        length = int(differing[0]) if len(differing) else length
    return length


def _encode(task: EvalTask, tokenizer: Tokenizer) -> Iterator[list[_Encoded]]:
    indices = range(len(task.examples))
    for first in indices[::_EXAMPLES_AT_ONCE]:
        examples = [task.pairs(index) for index in indices[first : first + _EXAMPLES_AT_ONCE]]
        texts = list({t: 0 for pairs in examples for p, e in pairs for t in (p.rstrip(), p + e)})
        batch = tokenizer.encode_batch(texts)
        tokens = {text: batch[index] for index, text in enumerate(texts)}
        for pairs in examples:
            yield [_Encoded(p, e, tokens[p.rstrip()], tokens[p + e]) for p, e in pairs]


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


def _as_core(pairs: list[_Encoded], kind: str, bos: list[int]) -> list[TokenizedPair]:
    """Rank choices by their tokens after the common prefix, and a schema by the common suffix."""
    texts = [pair.tokens for pair in pairs]
    endings = [len(pair.tokens) - _ending_start(pair) for pair in pairs]
    ranked = endings
    if kind == "multiple choice":
        prefix = common_prefix_length(texts)
        ranked = [len(text) - prefix for text in texts]
    elif kind == "schema":
        ranked = [common_prefix_length([text[::-1] for text in texts])] * len(texts)
    return list(map(TokenizedPair, (_joined(bos, text) for text in texts), endings, ranked))


def _as_harness(
    pairs: list[_Encoded], tokenizer: Tokenizer, bos: list[int]
) -> Iterator[TokenizedPair]:
    """Find the token where each ending of one prompt begins.

    One token may hold both the end of the prompt and the start of an ending. All endings are then
    scored from the last token boundary that they share with the prompt, so that each is charged
    for the same part of it.
    """
    prompt = pairs[0].prompt_tokens
    if all(_ending_is_separate(tokenizer, pair) for pair in pairs):
        start, characters = len(prompt), 0
    else:
        start = min(map(_ending_start, pairs))
        characters = len(_text_of(tokenizer, prompt[start:]).strip())
    # The first scored token needs at least one token before it.
    opening = bos if bos or start else [tokenizer.delimiter]
    for pair in pairs:
        ending = pair.tokens[start:]
        tokens = _joined(opening, prompt[:start], ending)
        yield TokenizedPair(tokens, len(ending), len(ending), characters)


def _ending_is_separate(tokenizer: Tokenizer, pair: _Encoded) -> bool:
    """Whether the tokens after as many as the prompt has hold exactly the ending."""
    rest = pair.tokens[len(pair.prompt_tokens) :]
    if not len(rest):
        return False
    if _ending_start(pair) == len(pair.prompt_tokens):
        return True
    # Llama 3 and Qwen merge a newline into the full stop before it. That changes the prompt's
    # last token, but the ending still has tokens of its own.
    white_space = pair.prompt[len(pair.prompt.rstrip()) :]
    rest_text = _text_of(tokenizer, rest)
    return (
        white_space.startswith(("\n", "\r"))
        and rest_text.endswith(pair.ending)
        and white_space.endswith(rest_text.removesuffix(pair.ending))
    )


def _ending_start(pair: _Encoded) -> int:
    """Count the tokens that the text shares with its prompt, leaving at least one to score."""
    return common_prefix_length([pair.prompt_tokens, pair.tokens[:-1]])


def _joined(opening: list[int], *parts: np.ndarray) -> np.ndarray:
    return np.concatenate([np.array(opening, np.int32), *parts], dtype=np.int32)


def _text_of(tokenizer: Tokenizer, tokens: np.ndarray) -> str:
    return b"".join(map(tokenizer.token_bytes, tokens.tolist())).decode(errors="replace")
