"""The weights that a run starts from: new ones, the user's module, --init or a checkpoint."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from shardmill.errors import SettingError, ShardmillError, named
from shardmill.model.gpt import GPT
from shardmill.model.hf.transformers_class import describe_class, layers_of
from shardmill.shards.same_vocabulary import vocabularies_differ
from shardmill.training.checkpoint.init_weights import (
    InitWeights,
    move_weights,
    open_base,
    tokenizer_name,
)
from shardmill.training.checkpoint.reading import Checkpoint
from shardmill.training.config.options import Settings
from shardmill.training.data.corpus import Corpus


@dataclass(kw_only=True)
class StartingModel:
    """What exists of the model before it is built. For a new run of a preset, that is nothing."""

    module: nn.Module | None  # the user's own, or a transformers class. It is trained in place
    init: InitWeights | None  # unless the run resumes. Building the model uses it up
    checkpoint: Checkpoint | None
    transformers: dict[str, Any] | None = None  # the config that rebuilds a transformers class
    note: str | None = None  # for the plan

    @property
    def can_recompute(self) -> bool:
        """Whether we know the model's layers, as activation checkpointing must."""
        if self.transformers and self.module is not None:
            return bool(layers_of(self.module))
        return isinstance(self.module, GPT | None)


def open_start(
    known: Settings, module: nn.Module | None, checkpoint: Checkpoint | None, corpus: Corpus
) -> StartingModel:
    """Open the weights, and check that they fit the data and the settings."""
    if known.new_vocabulary and not known.init:
        raise SettingError(
            f"{named('new_vocabulary')} needs {named('init')}: a preset gets the data's vocabulary "
            "anyway",
            "new_vocabulary",
        )
    # An architecture that our GPT cannot hold is trained as the user's own module would be.
    init = note = transformers = None
    if checkpoint:
        vocabulary, run = checkpoint.state.vocabulary, str(checkpoint.run)
        _require_vocabulary(known, corpus, vocabulary, run, can_move=False)
        if checkpoint.state.transformers:
            module = checkpoint.load_model()
            transformers = describe_class(module)
    elif known.init:
        init = open_base(known.init)
        if known.new_vocabulary and init.vocabulary != corpus.vocabulary:
            init, note = move_weights(init, known.init, corpus.tokenizer)
        _require_vocabulary(known, corpus, init.vocabulary, known.init, can_move=True)
        if not isinstance(init.model, GPT):
            module, transformers = init.model, describe_class(init.model)

    start = StartingModel(
        module=module, init=init, checkpoint=checkpoint, transformers=transformers, note=note
    )
    if transformers:
        _refuse_gpt_settings(known, start)
    return start


def _require_vocabulary(
    known: Settings, corpus: Corpus, vocabulary: str | None, name: str, can_move: bool
) -> None:
    """Refuse data whose vocabulary is not that of the weights at `name`."""
    if not vocabularies_differ(vocabulary, corpus.vocabulary):
        return
    tokenizer = tokenizer_name(name)
    if known.shards:
        advice = f"convert it with `shardmill retokenize {corpus.locations[0]} DST {tokenizer}`"
    else:
        advice = f"give {named('tokenizer', tokenizer)}"
    if can_move:
        advice += f", or move the model to it with {named('new_vocabulary', True)}"
    raise ShardmillError(f"the data's vocabulary is not that of {name}: {advice}")


def _refuse_gpt_settings(known: Settings, start: StartingModel) -> None:
    kind = type(start.module).__name__
    for name in (*known.shape, "depth"):
        if getattr(known, name) is not None:
            raise SettingError(
                f"{named(name)} is for our GPT, and this is a {kind}: leave it out", name
            )
    if known.activation_checkpointing and not start.can_recompute:
        raise SettingError(
            f"a {kind} has no {named('activation_checkpointing')}: leave it out",
            "activation_checkpointing",
        )
