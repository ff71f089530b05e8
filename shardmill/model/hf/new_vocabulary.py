"""Moves a trained model to another vocabulary."""

import contextlib
import itertools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardmill.errors import ShardmillError, named
from shardmill.model.gpt import GPT
from shardmill.model.plus import PlusGPT
from shardmill.model.weights import empty_gpt, load_state, unique_state
from shardmill.tokenizer import Tokenizer

Spellings = list[list[int]]  # for each new id, old ids. Empty where there are none

_TABLES = ("embedding.weight", "head.weight", "values.weight")  # with a row for each id


def spell(old: Tokenizer, new: Tokenizer) -> Spellings:
    """Each new token as the same old one, or else as the old ones that spell it."""
    specials = set(old.special_tokens.values())
    # Of two that are equal, the later one: byte fallbacks come first, and are rarely trained.
    known = {old.token_bytes(t): t for t in range(old.vocab_size) if t not in specials}
    longest, texts = max(map(len, known)), dict[int, str]()
    spellings = [_greedy(new.token_bytes(t), known, longest) for t in range(new.vocab_size)]
    for token, spelling in enumerate(spellings):
        if len(spelling) > 1:
            with contextlib.suppress(UnicodeDecodeError):
                texts[token] = new.token_bytes(token).decode()
    # What the model has really read for such text, unless the old tokenizer changes it.
    encoded = old.encode_batch(list(texts.values()), continued=range(len(texts)))
    for number, token in enumerate(texts):
        if b"".join(map(old.token_bytes, ids := encoded[number].tolist())) == texts[token].encode():
            spellings[token] = ids
    for name, token in new.special_tokens.items():
        same = old.special_tokens.get(name, old.delimiter if token == new.delimiter else None)
        spellings[token] = [] if same is None else [same]
    return spellings


def move_model(model: Any, spellings: Spellings, delimiter: int) -> nn.Module:
    """`model` with a row for each spelling: the mean of those rows, or if it is empty, of all."""
    if not isinstance(model, GPT):
        return _move_transformers(model, spellings, delimiter)
    moved = empty_gpt(replace(model.config, vocab_size=len(spellings)))
    state = unique_state(model)
    tables = [name for name in state if ".".join(name.split(".")[-2:]) in _TABLES]
    state |= {name: _rows(state[name], spellings) for name in tables}
    if isinstance(moved, PlusGPT):  # its rows are found by a hash of ids, so they start again
        state["bigrams.weight"] = moved.bigrams.weight
    load_state(moved, state, "the moved weights do not fit")
    return moved


def _greedy(text: bytes, known: dict[bytes, int], longest: int) -> list[int]:
    """The longest old token at each place. It also spells a part of a character."""
    ids, start = [], 0
    while start < len(text):
        stops = range(min(len(text), start + longest), start, -1)
        stop = next((stop for stop in stops if text[start:stop] in known), None)
        ids += [] if stop is None else [known[text[start:stop]]]
        start = stop or start + 1
    return ids


@torch.no_grad()
def _rows(table: Tensor, spellings: Spellings) -> Tensor:
    spellings = [[token for token in ids if token < len(table)] for ids in spellings]
    lengths = torch.tensor(list(map(len, spellings)))
    ids = torch.tensor(list(itertools.chain(*spellings)), dtype=torch.int64)
    matrix = table.reshape(len(table), -1)  # a head's bias is a vector
    rows = F.embedding_bag(ids, matrix, lengths.cumsum(0) - lengths, mode="mean")
    rows[lengths == 0] = matrix.mean(dim=0)
    return rows.reshape(-1, *table.shape[1:])


@torch.no_grad()
def _move_transformers(model: Any, spellings: Spellings, delimiter: int) -> nn.Module:
    def tables() -> list[Tensor]:
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        return [table for layer in layers for table in layer.parameters()]

    size = len(tables()[0])
    for name, parameter in model.named_parameters():
        if "embed" in name and len(parameter) == size and parameter not in set(tables()):
            raise ShardmillError(
                f"{named('new_vocabulary')} cannot move the {name} of a {type(model).__name__}: "
                "retokenize the shards instead"
            )
    moved = [_rows(table, spellings) for table in tables()]
    model.resize_token_embeddings(len(spellings), mean_resizing=False)
    for table, rows in zip(tables(), moved, strict=True):
        table.copy_(rows)
    # The old ids would now freeze or stop at some other token.
    model.get_input_embeddings().padding_idx = None
    for config in (model.config.get_text_config(), model.generation_config):
        config.bos_token_id, config.eos_token_id, config.pad_token_id = delimiter, delimiter, None
    return model
