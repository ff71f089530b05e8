"""Opens trained weights, from a run or in transformers' format, to fine-tune or to use."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from shardmill.errors import ShardmillError, named
from shardmill.model.any_model import context_of
from shardmill.model.hf.base import Base
from shardmill.model.hf.export_tokenizer import trained_template
from shardmill.model.hf.files import is_run
from shardmill.model.hf.load import open_pretrained
from shardmill.model.hf.new_vocabulary import move_model, spell
from shardmill.model.hf.transformers_class import generation_settings
from shardmill.shards.same_vocabulary import vocabularies_differ
from shardmill.storage.checksums import file_checksum
from shardmill.tokenizer import Tokenizer, load_tokenizer
from shardmill.tokenizer.chat import ChatEncoder
from shardmill.training.checkpoint.checksums import Checksums
from shardmill.training.checkpoint.reading import (
    checkpoint_folder,
    checksums_of,
    no_checkpoint,
    open_checkpoint,
)
from shardmill.training.checkpoint.state import CheckpointState
from shardmill.training.checkpoint.state_json import STATE_FILE

_ASSUMED_CONTEXT = 2048  # of a model that states none


@dataclass(frozen=True)
class InitWeights:
    """A trained model to start from or to use, and what it was trained on."""

    model: Any
    tokenizer: Tokenizer | None  # a run on other programs' shards may have none
    vocabulary: str | None
    max_seq_len: int  # the longest row that it has seen, which may be below its context
    is_chat: bool = False  # it was trained on conversations
    base: dict[str, Any] | None = None  # the fields of a `Base`, if it began as a pretrained model
    state: CheckpointState | None = None  # if it is a run


def open_weights(name: str, module: nn.Module | None = None) -> InitWeights:
    """Open a run or a pretrained model. For a run of the user's own `module`, pass that, loaded."""
    if not is_run(name):
        model, own, base = open_pretrained(name)
        longest = base.max_seq_len or _ASSUMED_CONTEXT
        is_chat = base.export_state.is_chat
        return InitWeights(model, own, own.fingerprint, longest, is_chat, asdict(base))
    checkpoint = open_checkpoint(name)
    module = checkpoint.load_model() if module is None else module
    state = checkpoint.state
    tokenizer = run_tokenizer(checkpoint.run, state.vocabulary)
    max_seq_len = min(state.max_seq_len, context_of(module) or state.max_seq_len)
    stored = state.base
    if stored and tokenizer and not state.is_chat:
        tokenizer = _with_template_of(Base(**stored), tokenizer)
    elif not stored and (generation := generation_settings(module)):
        stored = asdict(Base({}, generation))
    return InitWeights(
        module, tokenizer, state.vocabulary, max_seq_len, state.is_chat, stored, state
    )


def open_base(name: str) -> InitWeights:
    """Open weights to train on. A run on conversations passes on its template and stop tokens."""
    init = open_weights(name)
    if not (init.is_chat and init.base and init.tokenizer and init.state):
        return init
    chat, tokenizer = ChatEncoder(init.tokenizer), init.tokenizer
    stops = chat.end_of_turn if chat.end_of_turn_text in tokenizer.special_tokens else []
    template = trained_template(chat, tokenizer)
    base = Base(**init.base).with_chat(template, [tokenizer.delimiter, *stops])
    return replace(init, base=asdict(base))


def _with_template_of(base: Base, tokenizer: Tokenizer) -> Tokenizer:
    """Give a run on plain text its base's chat template, whichever tokenizer made its shards."""
    template = base.chat_template(tokenizer)
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    if template in (None, tokenizer.chat_template):
        return tokenizer
    return tokenizer.with_chat_template(str(template))


def move_weights(init: InitWeights, name: str, new: Tokenizer | None) -> tuple[InitWeights, str]:
    """Move the weights to the data's vocabulary. Also return a line about it for the plan."""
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
    """Load and check a run's copy of its tokenizer. `vocabulary` is what its weights expect."""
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
    if vocabularies_differ(vocabulary, tokenizer.fingerprint):
        raise checksums.damaged("tokenizer.json", "it is not the vocabulary of the weights")
    return tokenizer


def tokenizer_name(name: str) -> str:
    """Return the name by which the tokenizer of these weights loads. A checkpoint's is its run."""
    return str(Path(name).resolve().parent.parent) if Path(name, STATE_FILE).exists() else name


def weights_checksum(name: str | None) -> str | None:
    """Return a checksum of the weights at an absolute path. A Hub name has none."""
    if not name or not os.path.isabs(name):
        return None
    if is_run(name):
        if (folder := checkpoint_folder(name)) is None:
            raise no_checkpoint(name)
        checksums, weights = checksums_of(folder), "model.safetensors"
        checksums.require(weights)
        return checksums.by_name.get(weights) or file_checksum(folder / weights)
    files = sorted(Path(name).glob("*.safetensors"))
    return file_checksum(*files) if files else None
