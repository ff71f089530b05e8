"""From raw text to a trained GPT. The names here, and `shardmill.stream`, are the public API.

Each command is also a call, whose keywords are its flags. It has the same name, except that `prep`
is `prepare`. `cli/table.py` says where each one is. `open` and `Loader` read shards.
"""

import importlib

TYPE_CHECKING = False  # a Ctrl-C while this imports, even `typing`, would print a traceback
if TYPE_CHECKING:
    from typing import Any

    from shardmill.errors import ShardmillError
    from shardmill.loader.adapters.hf_trainer import TransformersTrainer as TransformersTrainer
    from shardmill.loader.batch import Batch
    from shardmill.loader.loader import Loader
    from shardmill.model.config import GPTConfig
    from shardmill.model.gpt import GPT
    from shardmill.ops.classifier.fit import fit_classifier
    from shardmill.ops.convert.convert import convert
    from shardmill.ops.convert.retokenize import retokenize
    from shardmill.ops.curate.curate import curate
    from shardmill.ops.fit_tokenizer.fit import fit_tokenizer
    from shardmill.ops.inspect.info import info
    from shardmill.ops.inspect.search import search
    from shardmill.ops.inspect.show import show
    from shardmill.ops.inspect.verify import verify
    from shardmill.ops.prepare.prepare import prepare
    from shardmill.ops.report.report import report
    from shardmill.ops.score.score import score
    from shardmill.runs.compare import compare
    from shardmill.runs.evaluate import evaluate
    from shardmill.runs.export import export
    from shardmill.runs.generate import generate
    from shardmill.runs.run import Run
    from shardmill.runs.trace import trace
    from shardmill.runs.train import train
    from shardmill.shards import Dataset
    from shardmill.shards import open_dataset as open
    from shardmill.studies.ablate import ablate
    from shardmill.studies.tune_mix import tune_mix
    from shardmill.tokenizer import Tokenizer, load_tokenizer

__version__ = "0.2.0"
__all__ = [
    "GPT", "Batch", "Dataset", "GPTConfig", "Loader", "Run", "ShardmillError", "Tokenizer",
    "ablate", "compare", "convert", "curate", "evaluate", "export", "fit_classifier",
    "fit_tokenizer", "generate", "info", "load_tokenizer", "open", "prepare", "report",
    "retokenize", "score", "search", "show", "trace", "train", "tune_mix", "verify",
]  # fmt: skip

# Each name is imported on first use, so that only those who need torch wait for it. The commands'
# calls are found in cli/table.py.
_MODULES = {
    "Batch": "loader.batch",
    "Dataset": "shards",
    "GPT": "model.gpt",
    "GPTConfig": "model.config",
    "Loader": "loader.loader",
    "Run": "runs.run",
    "ShardmillError": "errors",
    "Tokenizer": "tokenizer",
    "TransformersTrainer": "loader.adapters.hf_trainer",  # too slow for `import *`
    "load_tokenizer": "tokenizer",
    "open": "shards",
}


def __getattr__(name: str) -> "Any":
    if name in ("errors", "stream"):
        return importlib.import_module(f"shardmill.{name}")
    if name in _MODULES:
        module = importlib.import_module(f"shardmill.{_MODULES[name]}")
        return getattr(module, "open_dataset" if name == "open" else name)

    table = importlib.import_module("shardmill.cli.table")
    for command in table.COMMANDS.values():  # each command's call is public
        if command.call == name:
            return command.load(name)
    raise AttributeError(f"module 'shardmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
