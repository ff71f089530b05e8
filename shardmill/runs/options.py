"""The options of `generate`, `evaluate` and `export`.

A method of `Run` takes a class such as `GenerateOptions`. The command, and the function of the same
name, take its subclass `GenerateModelOptions`, which adds the model.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from shardmill.checks import as_bytes, as_local_path, as_path, as_run, as_token
from shardmill.errors import SettingError, named
from shardmill.option_groups import (
    ALLOW_LOSSY_HELP,
    VAL_SET_HELP,
    VAL_SET_SIZE,
    VAL_SET_SIZE_HELP,
    InputOptions,
    as_dtype,
)
from shardmill.options import Options, argument, option
from shardmill.sources import as_val_sets


def _as_texts(setting: str, value: Any) -> tuple[str, ...]:
    """Return one string, or several, as a tuple."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    texts = tuple(value) if is_several else (value,)
    if not all(isinstance(text, str) for text in texts):
        raise SettingError(f"{named(setting)} takes text", setting)
    return texts


def _as_prompt(setting: str, value: Any) -> str | tuple[str, ...]:
    """Keep a single string as it is, since `Run.generate` then returns a string too."""
    return value if isinstance(value, str) else _as_texts(setting, value)


def _expand_escapes(typed: list[str]) -> list[str]:
    from shardmill.readers.options import unescape  # here, so that --help imports no reader

    return [unescape(text) for text in typed]


def _as_shards(setting: str, value: Any) -> str:
    """Return a path or URL. An open `Dataset` stands for its address."""
    return as_path(setting, getattr(value, "address", value))


@dataclass(frozen=True)
class ModelArgument(Options):
    model: str = argument(
        "a run or one of its checkpoints, a transformers folder, or a Hub name such as gpt2",
        metavar="MODEL",
        check=as_run,
    )


@dataclass(frozen=True)
class DeviceOptions(Options):
    device: Literal["auto", "cpu", "cuda"] = option(
        "auto", "where to run the model; auto takes a GPU if there is one", group="machine"
    )
    # The default is fp32 because bf16 would round GPT-2's logits, which lie near -100, to 0.5.
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "fp32",
        "precision of matmuls; 16 bits are faster on a GPU, but round the logits",
        group="machine",
        metavar="fp32|bf16|fp16",
    )


_SAMPLING = "sampling, in the order applied"


@dataclass(frozen=True)
class GenerateOptions(DeviceOptions):
    prompt: str | Sequence[str] = option(
        "",
        "the text to continue or reply to; there may be several (default: write a new document)",
        by_position=True,
        several="repeats",
        metavar="TEXT",
        check=_as_prompt,
    )
    chat: bool | None = option(
        None, "reply to the prompt as the assistant (default: on if trained on conversations)"
    )
    system: str | None = option(None, "the system message of the chat", metavar="TEXT")
    samples: int = option(1, "how many samples to generate for each prompt")
    max_tokens: int = option(200, "the most new tokens in a sample")
    stop: Sequence[str] = option(
        (),
        "end a sample before this text; there may be several",
        several="repeats",
        metavar="TEXT",
        check=_as_texts,
        from_flag=_expand_escapes,
    )
    seq_len: int | None = option(
        None, "how many tokens the model sees at once (default: as many as in training)"
    )
    batch_size: int = option(16, "how many samples to generate at once")

    temperature: float = option(
        0.8, "divide the logits by this; 0 is greedy", group=_SAMPLING, metavar="T", allow_zero=True
    )
    top_k: int | None = option(None, "keep the K likeliest tokens", group=_SAMPLING, metavar="K")
    top_p: float = option(
        1.0,
        "keep the fewest tokens whose probabilities add up to P",
        group=_SAMPLING,
        metavar="P",
        at_most=1,
    )
    min_p: float = option(
        0.0,
        "drop tokens whose probability is below P times the likeliest token's",
        group=_SAMPLING,
        metavar="P",
        allow_zero=True,
        at_most=1,
    )
    seed: int | None = option(
        None,
        "the same seed gives the same text (default: random)",
        group=_SAMPLING,
        allow_zero=True,
    )

    @property
    def prompts(self) -> Sequence[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt

    def check_conflicts(self) -> None:
        if not self.prompts:
            raise SettingError(f"{named('prompt')} takes text", "prompt")
        if "" in self.stop:
            raise SettingError(f"{named('stop')} cannot be empty", "stop")
        if "" in self.prompts:
            needs_prompt = f"needs a {named('prompt')} to reply to"
            if self.chat:
                raise SettingError(f"{named('chat', True)} {needs_prompt}", "chat")
            if self.system is not None:
                raise SettingError(f"{named('system')} {needs_prompt}", "system")


@dataclass(frozen=True)
class GenerateModelOptions(GenerateOptions, ModelArgument):
    """Continue a text with a trained model, or reply to it."""

    examples = (
        'shardmill generate runs/demo --prompt "Once upon a time" --samples 3',
        'shardmill generate gpt2 --prompt "The capital of France is" --temperature 0',
        'shardmill generate runs/chat --prompt "Why is the sky blue?"',
    )

    json: bool = option(False, "print each sample as one line of JSON", only="command")


_VAL_SETS = "held-out sets"
_TASKS, _FOREIGN_SHARDS = "tasks", "if the shards do not say"


@dataclass(frozen=True)
class EvaluateOptions(DeviceOptions, InputOptions):
    shards: Any = option(
        None,
        "measure loss, perplexity and bits per byte on this dataset",
        by_position=True,
        metavar="DIR",
        check=_as_shards,
    )
    split: Literal["val", "train"] | None = option(
        None, "which split of the shards to score (default: val, or the part that the run held out)"
    )
    limit: int | None = option(
        None, "score only the first N documents, and the first N examples of each task"
    )
    seq_len: int | None = option(
        None,
        "how many tokens the model sees at once "
        "(default: as in training; for shards and sets, as in its first training, up to 2,048)",
    )
    batch_tokens: int | None = option(
        None, "tokens in one forward pass (default: 2,048, or 16,384 on a GPU)"
    )

    val_set: dict[str, str] | None = option(
        None,
        f"{VAL_SET_HELP}. The input options say how to read its files",
        group=_VAL_SETS,
        several="words",
        metavar="NAME=DATA",
        check=as_val_sets,
    )
    val_set_size: str | int = option(
        VAL_SET_SIZE, VAL_SET_SIZE_HELP, group=_VAL_SETS, metavar="SIZE", check=as_bytes
    )
    allow_lossy: bool = option(False, ALLOW_LOSSY_HELP, group=_VAL_SETS)

    task: tuple[str, ...] = option(
        (),
        "score on these files of examples, or on tasks from the Hub: arc_easy, arc_challenge, "
        "piqa, hellaswag, winogrande, boolq, mmlu, lambada",
        group=_TASKS,
        metavar="NAME|FILE",
        check=as_path,
    )
    # Each name in `evals.tasks.TASKS` has a field here.
    lambada: str | None = option(
        None,
        "score on LAMBADA (OpenAI's version), from this file",
        group=_TASKS,
        metavar="FILE",
        check=as_local_path,
    )
    hellaswag: str | None = option(
        None,
        "score on HellaSwag, from this file with labels",
        group=_TASKS,
        metavar="FILE",
        check=as_local_path,
    )
    shots: int | None = option(
        None, "put N solved examples before each one (default: 0)", group=_TASKS, allow_zero=True
    )
    scoring: Literal["harness", "core"] | None = option(
        None,
        "follow the rules of lm-evaluation-harness, or of nanochat's CORE (default: harness)",
        group=_TASKS,
    )
    core: str | None = option(
        None,
        "compute CORE from this folder of its 22 tasks, which have their own shots and scoring",
        group=_TASKS,
        metavar="DIR",
        check=as_local_path,
    )
    per_example: str | None = option(
        None,
        "write each example's result to this JSONL file",
        group=_TASKS,
        metavar="FILE",
        check=as_local_path,
    )

    tokenizer: Any = option(None, "the tokenizer that made them", group=_FOREIGN_SHARDS)
    shard_dtype: Literal["uint16", "uint32"] | None = option(
        None, "the type of their tokens", group=_FOREIGN_SHARDS, check=as_dtype
    )
    delimiter: str | int | None = option(
        None,
        "the name or id of the token between their documents, or none",
        group=_FOREIGN_SHARDS,
        metavar="TOKEN",
        check=as_token,
    )

    def check_conflicts(self) -> None:
        has_tasks = self.lambada or self.hellaswag or self.task
        if self.shards is None and not (self.val_set or has_tasks or self.core):
            choices = ", ".join(map(named, ("shards", "val_set", "task", "core")))
            raise SettingError(f"give something to score on: {choices}", "shards")
        for each in fields(InputOptions):
            if getattr(self, each.name) != each.default and not self.val_set:
                message = f"{named(each.name)} says how to read the files of {named('val_set')}"
                raise SettingError(message, each.name)
        is_unused = {
            "shots": self.shots is not None,
            "scoring": self.scoring and not (self.core and self.scoring == "core"),
            "per_example": self.per_example and not self.core,
        }
        for name in () if has_tasks else filter(is_unused.get, is_unused):
            reason = ", since CORE's tasks have their own" if self.core else ""
            raise SettingError(f"{named(name)} needs {named('task')}{reason}", name)


@dataclass(frozen=True)
class EvaluateModelOptions(EvaluateOptions, ModelArgument):
    """Score a model on held-out text and on tasks."""

    examples = (
        "shardmill evaluate runs/demo --shards shards/demo",
        "shardmill evaluate runs/demo --val-set wiki=wiki.jsonl code=shards/code",
        "shardmill evaluate gpt2 --task arc_easy piqa quiz.jsonl --shots 5",
        "shardmill evaluate gpt2 --core eval_bundle",
    )

    json: bool = option(False, "print the scores as one JSON object", only="command")


@dataclass(frozen=True)
class ExportOptions(Options):
    folder: str = argument(
        "a new folder, or an earlier export to replace", metavar="DIR", check=as_local_path
    )
    dtype: Literal["fp32", "bf16", "fp16"] = option("fp32", "the type to store the weights in")
    chat: bool | None = option(
        None,
        "store what ends a reply, and the default chat template if the tokenizer has none "
        "(default: on if trained on conversations)",
    )


@dataclass(frozen=True)
class ExportModelOptions(ExportOptions, ModelArgument):
    """Write a model and its tokenizer as a folder that transformers loads, with no remote code."""
