"""Trained weights, in a run or in transformers' format: opening them, and telling them apart."""

import hashlib
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import xxhash
from torch import nn

from shardmill.errors import ShardmillError, named
from shardmill.model.any_model import context_of
from shardmill.model.hf.base import Base
from shardmill.model.hf.export_tokenizer import trained_template
from shardmill.model.hf.files import is_run
from shardmill.model.hf.load import open_pretrained
from shardmill.model.hf.new_vocabulary import move_model, spell
from shardmill.model.hf.transformers_class import generation_settings
from shardmill.storage.checksums import file_checksum
from shardmill.tokenizer import Tokenizer, load_tokenizer
from shardmill.tokenizer.chat import ChatEncoder
from shardmill.training.checkpoint.checksums import Checksums
from shardmill.training.checkpoint.files import open_checkpoint

_ASSUMED_CONTEXT = 2048  # of a model that states none


@dataclass(frozen=True)
class InitWeights:
    """A trained model to start from or to use, and what it was trained on."""

    model: Any
    tokenizer: Tokenizer | None  # a run on bare shards may have none
    vocabulary: str | None
    max_seq_len: int  # the longest row that it has met, which may be below its context
    is_chat: bool = False  # a run on conversations
    base: dict[str, Any] | None = None  # the fields of a `Base`, for a pretrained model or its run


def open_weights(name: str, module: nn.Module | None = None) -> InitWeights:
    """`module` already holds the weights, for a run of a user's own."""
    if not is_run(name):
        model, own, base = open_pretrained(name)
        longest = base.max_seq_len or _ASSUMED_CONTEXT
        is_chat = base.export_state.is_chat
        return InitWeights(model, own, own.fingerprint, longest, is_chat, asdict(base))
    checkpoint = open_checkpoint(name)
    module = checkpoint.load_model() if module is None else module
    tokenizer, state = run_tokenizer(checkpoint.run, checkpoint.vocabulary), checkpoint.state
    max_seq_len = min(checkpoint.max_seq_len, context_of(module) or checkpoint.max_seq_len)
    is_chat = bool(state.get("chat") or state["settings"].get("chat"))
    stored = state.get("base")
    if stored and tokenizer and not is_chat:
        tokenizer = _with_template_of(Base(**stored), tokenizer)
    elif not stored and (generation := generation_settings(module)):
        stored = asdict(Base({}, generation))
    vocabulary = state["vocabulary"]
    return InitWeights(module, tokenizer, vocabulary, max_seq_len, is_chat, stored)


def open_base(name: str) -> InitWeights:
    """Open weights to train on. A run on conversations hands on how it learned to chat."""
    init = open_weights(name)
    if not (init.is_chat and init.base and init.tokenizer and is_run(name)):
        return init
    chat, tokenizer = ChatEncoder(init.tokenizer), init.tokenizer
    stops = chat.end_of_turn if chat.end_of_turn_text in tokenizer.special_tokens else []
    template = trained_template(chat, tokenizer)
    base = Base(**init.base).with_chat(template, [tokenizer.delimiter, *stops])
    return replace(init, base=asdict(base))


def _with_template_of(base: Base, tokenizer: Tokenizer) -> Tokenizer:
    """A run on plain text still chats as its base did, whichever tokenizer made its shards."""
    template = base.chat_template(tokenizer)
    if isinstance(template, list):
        template = {named["name"]: named["template"] for named in template}.get("default")
    if template in (None, tokenizer.chat_template):
        return tokenizer
    return tokenizer.with_chat_template(str(template))


def move_weights(init: InitWeights, name: str, new: Tokenizer | None) -> tuple[InitWeights, str]:
    """The weights moved to the data's vocabulary, and a line on what became of their rows."""
    if init.tokenizer is None:
        raise ShardmillError(
            f"{name} has no tokenizer, so {named('new_vocabulary')} cannot read its tokens"
        )
    if new is None:
        raise ShardmillError(
            f"{named('new_vocabulary')} needs the data's tokenizer: give {named('tokenizer')}"
        )
    spellings = spell(init.tokenizer, new)
    model = move_model(init.model, spellings, new.delimiter)
    kept = sum(len(spelling) == 1 for spelling in spellings)
    note = f"{kept:,} of {len(spellings):,} tokens keep their rows, and the rest start from means"
    base = init.base and asdict(Base(**init.base).moved(init.tokenizer, new))
    return replace(init, model=model, tokenizer=new, vocabulary=new.fingerprint, base=base), note


def run_tokenizer(run: Path, vocabulary: str | None = None) -> Tokenizer | None:
    """A run's copy of its data's tokenizer, checked. `vocabulary` is that of its weights."""
    if not (folder := run / "tokenizer").is_dir():
        return None
    advice = f"restore it, or remove {folder} and run the training command again, which saves it"
    checksums = Checksums(folder, advice)
    for name in checksums.by_name:
        checksums.check(name)
    try:
        tokenizer = load_tokenizer(folder)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ShardmillError(f"{folder} does not load ({error}): {advice}") from None
    if vocabulary not in (None, tokenizer.fingerprint):
        raise checksums.damaged("tokenizer.json", "it is not the vocabulary of the weights")
    return tokenizer


def tokenizer_name(name: str) -> str:
    """What to give as TOKENIZER for these weights. A checkpoint's is in its run."""
    return str(open_checkpoint(name).run) if Path(name, "state.json").exists() else name


def digest_of(name: str | None) -> str | None:
    """Of the weights in a folder, given by its absolute path. A Hub name has none."""
    if not name or not os.path.isabs(name):
        return None
    if is_run(name):
        checkpoint, weights = open_checkpoint(name), "model.safetensors"
        checkpoint.checksums.require(weights)
        return checkpoint.checksums.by_name.get(weights) or file_checksum(checkpoint.path / weights)
    files = sorted(Path(name).glob("*.safetensors"))
    hasher = xxhash.xxh3_64()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: hasher)
    return hasher.hexdigest() if files else None
