"""`shardmill.Run`, which keeps a trained model loaded to generate, evaluate and export."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from shardmill.calls import operation
from shardmill.checks import as_local_path
from shardmill.runs.evaluate import score_model
from shardmill.runs.export import write_export
from shardmill.runs.generate import grow_samples
from shardmill.runs.options import EvaluateOptions, ExportOptions, GenerateOptions
from shardmill.runs.trained_model import TrainedModel
from shardmill.tokenizer import Tokenizer
from shardmill.training.checkpoint.logs import MetricsLog
from shardmill.training.checkpoint.reading import open_checkpoint


class Run:
    """A trained model. `shardmill.train` returns one, and `Run(path)` opens it again.

    Args:
        path: A run, whose newest checkpoint is used; or one of its checkpoints, a transformers
            folder, or a Hub name such as "gpt2".
        model: If the run trained your own module, a module of that kind to load the weights into.

    >>> _ = shardmill.train("shards/web", out="runs/doc", steps=2, seq_len=32, batch_size=2)
    >>> run = shardmill.Run("runs/doc")
    >>> run.generate("Once", max_tokens=5).startswith("Once")
    True
    >>> run.evaluate(shards="shards/web", limit=2)["split"]
    'val'
    >>> run.export("exports/doc")
    PosixPath('exports/doc')
    """

    def __init__(self, path: str | os.PathLike[str], model: nn.Module | None = None) -> None:
        self._name = as_local_path("path", path)
        self.path = Path(self._name)
        self.module = model  # the user's own module. `train` sets it to the one that it trained
        if model is not None:
            open_checkpoint(self.path).restore_model(model)

    def __repr__(self) -> str:
        return f"<Run {self._name}>"

    @cached_property
    def _trained(self) -> TrainedModel:
        return TrainedModel(self._name, self.module)

    @property
    def model(self) -> nn.Module:
        """The trained module."""
        return self._trained.module

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer of the data that it was trained on."""
        return self._trained.require_tokenizer()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of the run's metrics.jsonl."""
        return MetricsLog(self.path).read()

    @operation(GenerateOptions)
    def generate(self, options: GenerateOptions) -> Any:
        """Return the prompt with its continuation, or with `chat`, only the reply to it.

        A list of prompts, or more than one sample, gives a list of strings.
        """
        growing = grow_samples(self._trained, options)
        texts = [sample.opening + sample.text for sample in growing if sample.ended]
        return texts[0] if isinstance(options.prompt, str) and options.samples == 1 else texts

    @operation(EvaluateOptions)
    def evaluate(self, options: EvaluateOptions) -> dict[str, Any]:
        """Score the model on shards, held-out sets and tasks. Return what `evaluate --json` prints.

        `shards` may be an open `Dataset`. It stands for its path, so `split` still chooses what is
        scored. A `task`'s scores are under its name, or under its file's without the extension.
        """
        return score_model(self._trained, options)

    @operation(ExportOptions)
    def export(self, options: ExportOptions) -> Path:
        """Write the model and its tokenizer as a folder for transformers, and return its path."""
        return write_export(self._trained, options)
