"""Moves a trained model to another vocabulary.

Each new token is spelt with old tokens, and its embedding starts as the mean of theirs.
"""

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

Spellings = list[list[int]]  # for each new id, the old ids that spell it, which may be none

# These weights of our GPT have a row for each token.
_TABLES = ("embedding.weight", "head.weight", "values.weight")


def spell(old: Tokenizer, new: Tokenizer) -> Spellings:
    """Spell each new token with old ones. A token that both vocabularies have spells itself."""
    specials = set(old.special_tokens.values())
    # If two tokens have the same bytes, the later wins: byte fallbacks come first, and are rarely
    # trained.
    old_ids = {old.token_bytes(t): t for t in range(old.vocab_size) if t not in specials}
    longest = max(map(len, old_ids))
    spellings = [_greedy(new.token_bytes(t), old_ids, longest) for t in range(new.vocab_size)]

    # Where a new token is whole text, prefer the old tokenizer's encoding of it, since the model
    # was trained on that. Keep the greedy spelling if the old tokenizer changes the text.
    texts: dict[int, str] = {}
    for token, spelling in enumerate(spellings):
        if len(spelling) > 1:
            with contextlib.suppress(UnicodeDecodeError):
                texts[token] = new.token_bytes(token).decode()
    encoded = old.encode_batch(list(texts.values()), continued=range(len(texts)))
    for number, (token, text) in enumerate(texts.items()):
        ids = encoded[number].tolist()
        if b"".join(map(old.token_bytes, ids)) == text.encode():
            spellings[token] = ids

    for name, token in new.special_tokens.items():
        if name in old.special_tokens:
            spellings[token] = [old.special_tokens[name]]
        else:
            spellings[token] = [old.delimiter] if token == new.delimiter else []
    return spellings


def move_model(model: Any, spellings: Spellings, delimiter: int) -> nn.Module:
    """Return the model with its embeddings and head rebuilt, one row for each spelling."""
    if not isinstance(model, GPT):
        return _move_transformers(model, spellings, delimiter)
    moved = empty_gpt(replace(model.config, vocab_size=len(spellings)))
    state = unique_state(model)
    tables = [name for name in state if ".".join(name.split(".")[-2:]) in _TABLES]
    state |= {name: _mean_rows(state[name], spellings) for name in tables}
    if isinstance(moved, PlusGPT):  # bigram rows are found by a hash of the ids, so reset them
        state["bigrams.weight"] = moved.bigrams.weight
    load_state(moved, state, "the moved weights do not fit")
    return moved


def _greedy(text: bytes, old_ids: dict[bytes, int], longest: int) -> list[int]:
    """Spell bytes by always taking the longest old token, also within a character."""
    ids, start = [], 0
    while start < len(text):
        for stop in range(min(len(text), start + longest), start, -1):
            if text[start:stop] in old_ids:
                ids.append(old_ids[text[start:stop]])
                start = stop
                break
        else:  # no old token begins with this byte
            start += 1
    return ids


@torch.no_grad()
def _mean_rows(table: Tensor, spellings: Spellings) -> Tensor:
    """Return the mean of each spelling's rows in `table`, or of all rows for an empty spelling."""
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
    moved = [_mean_rows(table, spellings) for table in tables()]
    model.resize_token_embeddings(len(spellings), mean_resizing=False)
    for table, rows in zip(tables(), moved, strict=True):
        table.copy_(rows)
    # The old pad and EOS ids now mean other tokens, which would be frozen or end generation.
    model.get_input_embeddings().padding_idx = None
    for config in (model.config.get_text_config(), model.generation_config):
        config.bos_token_id = config.eos_token_id = delimiter
        config.pad_token_id = None
    return model
