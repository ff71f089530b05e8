"""A trained model put to use: generate, evaluate and export."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardmill.calls import public_call
from shardmill.checks import as_choice, as_count, as_local_path
from shardmill.console import byte_size, say
from shardmill.errors import SettingError, ShardmillError, flag, named
from shardmill.evals.likelihood import score_task, usual_batch_tokens
from shardmill.evals.tasks import TASKS, read_tasks
from shardmill.model.device import DTYPES, Device, pick_device
from shardmill.model.generation import Completion, Sampling, complete, start_completions
from shardmill.model.hf.architectures import NanoChat
from shardmill.model.hf.base import Base
from shardmill.model.hf.export import History, export_model
from shardmill.model.hf.load import is_run
from shardmill.model.objective import context_of, evaluating
from shardmill.runs.scoring import ScoreRequest, score_shards
from shardmill.shards import Dataset
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.chat import ChatEncoder
from shardmill.training.checkpoint.files import open_checkpoint
from shardmill.training.checkpoint.init_weights import InitWeights, open_weights
from shardmill.training.checkpoint.lineage import lineage_of
from shardmill.training.checkpoint.run_folder import METRICS, StepLog
from shardmill.training.config.options import Settings


class Run:
    """What `shardmill.train` returns. `Run(path)` opens one again, at its newest checkpoint.

    Args:
        path: A run, one of its checkpoints, a transformers folder, or a Hub name such as "gpt2".
        model: For a run of your own module, such a module. The weights are loaded into it.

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
        self._name = as_local_path("model", path)
        self.path = Path(self._name)
        # Internal: the user's module, and what shows a sample as it grows.
        self.module = model
        self.watch: Callable[[Completion], None] = lambda completion: None
        if model is not None:
            open_checkpoint(self.path).restore_model(model)

    def __repr__(self) -> str:
        return f"<Run {self._name}>"

    @property
    def model(self) -> nn.Module:
        return self._loaded.model

    @property
    def tokenizer(self) -> Tokenizer:
        if self._loaded.tokenizer is None:
            raise ShardmillError(f"{self._name} has no tokenizer: train it again with one")
        return self._loaded.tokenizer

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return StepLog(self.path / METRICS).read()

    @public_call()
    def generate(
        self,
        prompt: str | Sequence[str] = "",
        *,
        chat: bool | None = None,
        system: str | None = None,
        samples: int = 1,
        max_tokens: int = 200,
        stop: str | Sequence[str] = (),
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        seq_len: int | None = None,
        batch_size: int = 16,
        device: str = "auto",
        precision: str = "fp32",
    ) -> Any:
        """The prompt and its continuation, or with `chat`, the reply to it.

        `chat` is on by default for a model that was trained here on conversations.
        Several prompts or samples give a list. The keywords are `shardmill generate`'s flags.
        """
        sampling = Sampling.checked(temperature, top_k, top_p, min_p)
        samples, max_tokens = as_count("samples", samples), as_count("max_tokens", max_tokens)
        batch_size = as_count("batch_size", batch_size)
        seed = secrets.randbelow(10**6) if seed is None else as_count("seed", seed, least=0)
        prompts, stops = _texts("prompt", prompt), _texts("stop", () if stop is None else stop)
        for holds, rule in [
            (prompts, f"{named('prompt')} takes text"),
            (all(stops), f"{named('stop')} cannot be empty"),
            (
                not chat or all(prompts),
                f"{named('chat', True)} needs a {named('prompt')} to reply to",
            ),
            (
                system is None or all(prompts),
                f"{named('system')} needs a {named('prompt')} to reply to",
            ),
        ]:
            if not holds:
                raise SettingError(rule)
        machine, max_seq_len = pick_device(device, precision), self._max_seq_len(seq_len)
        chat = self._loaded.is_chat if chat is None else chat
        if system is not None and not chat:
            raise SettingError(f"{named('system')} needs {named('chat', True)}", "system")
        if chat and not all(prompts):
            raise SettingError(
                f"{self._name} was trained on conversations: give a {named('prompt')} to reply to, "
                f"or {named('chat', False)} for raw text",
                "prompt",
            )
        model, tokenizer = self.model, self.tokenizer
        if encoder := ChatEncoder(tokenizer) if chat else None:
            say(f"using {encoder.description}")
        stop_ids = self._base.stop_ids if self._base else ()
        made = start_completions(
            tokenizer, prompts, samples, max_tokens, seed, stops, encoder, system, stop_ids
        )
        self._check_prompt_length(max(len(each.prompt) for each in made), max_seq_len, chat)

        with self._running_on(machine, named("batch_size")):
            for first in range(0, len(made), batch_size):
                batch = made[first : first + batch_size]
                steps = complete(model, batch, sampling, max_seq_len, tokenizer.vocab_size)
                for completion in batch:  # the others grow meanwhile
                    while not completion.ended:
                        self.watch(completion)
                        next(steps)
                    self.watch(completion)
        texts = [each.opening + each.text for each in made]
        return texts[0] if isinstance(prompt, str) and samples == 1 else texts

    @public_call()
    def evaluate(
        self,
        shards: str | os.PathLike[str] | Dataset | None = None,
        *,
        split: str | None = None,
        limit: int | None = None,
        seq_len: int | None = None,
        batch_tokens: int | None = None,
        tokenizer: str | None = None,
        shard_dtype: str | None = None,
        delimiter: str | int | None = None,
        device: str = "auto",
        precision: str = "fp32",
        task: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
        **tasks: str | os.PathLike[str] | None,
    ) -> dict[str, Any]:
        """Loss, perplexity and bits per byte on `shards`, and scores on tasks, as a dict.

        `tasks` are JSONL files: `lambada=` and `hellaswag=`. `task` is one or more of multiple
        choice, whose scores go under each file's stem. The other keywords are
        `shardmill evaluate`'s flags. A `Dataset` stands for its path, so val is scored.
        """
        limit = None if limit is None else as_count("limit", limit)
        split = split and as_choice("split", split, ("val", "train"))
        for name in tasks.keys() - TASKS.keys():
            raise SettingError(f"{name} is no setting, and no task ({', '.join(TASKS)})")
        # A mistake in a file shows now, and not after the shards have been scored.
        posed = read_tasks(tasks, Settings(task=task).task or (), limit)
        if shards is None and not posed:
            wanted = ", ".join(map(flag, [*TASKS, "task"]))
            raise SettingError(f"give something to score on: {named('shards')}, {wanted}", "shards")
        machine = pick_device(device, precision)
        usual = usual_batch_tokens(machine)
        batch_tokens = as_count("batch_tokens", usual if batch_tokens is None else batch_tokens)
        max_seq_len = self._max_seq_len(seq_len)
        text = self.tokenizer if posed else None

        results: dict[str, Any] = {}
        with self._running_on(machine, named("batch_tokens")):
            if shards is not None:
                hints = {"tokenizer": tokenizer, "dtype": shard_dtype, "delimiter": delimiter}
                request = ScoreRequest(shards, split, limit, seq_len, batch_tokens, hints)
                results = score_shards(self._name, self._loaded, request, machine)
            for name, each in posed.items():
                assert text is not None
                sizes = max_seq_len, batch_tokens
                results[name] = score_task(each, self.model, text, *sizes, self._base)
        return results

    @public_call()
    def export(
        self, folder: str | os.PathLike[str], *, dtype: str = "fp32", chat: bool | None = None
    ) -> Path:
        """Write the model and its tokenizer as a folder that transformers loads.

        `dtype` is that of the weights. `chat` adds the default chat template if there is no other,
        as happens anyway for a run that was trained on conversations.
        """
        as_choice("dtype", dtype, DTYPES)
        as_local_path("export", folder)
        chat = self._loaded.is_chat if chat is None else chat
        if not dist.is_initialized() or dist.get_rank() == 0:
            loaded, is_base = self._loaded, not is_run(self._name)
            rows = lineage_of(self._name, loaded).rows(loaded.max_seq_len)
            history = History(self._base, loaded.max_seq_len, loaded.is_chat, is_base, rows)
            kind = export_model(self.model, self.tokenizer, Path(folder), dtype, chat, history)
            size = byte_size(Path(folder, "model.safetensors").stat().st_size)
            say(f"wrote {folder}: {kind}, {size} of {dtype} weights, and the tokenizer")
            if kind == NanoChat.name:
                say(f"{kind} needs transformers 5 or later")
        return Path(folder)

    @cached_property
    def _loaded(self) -> InitWeights:
        return open_weights(self._name, self.module)

    @property
    def _base(self) -> Base | None:
        return Base(**self._loaded.base) if self._loaded.base else None

    def _check_prompt_length(self, longest: int, max_seq_len: int, chat: bool) -> None:
        """Refuse a conversation that would lose its start. A text is continued from its end."""
        if longest <= max_seq_len:
            return
        if not chat:
            say(f"the model reads {max_seq_len:,} tokens, so it sees only the end of {longest:,}")
            return
        advice = "shorten it"
        if longest <= (context_of(self.model) or longest):
            advice += f", or raise {named('seq_len')}"
        raise ShardmillError(
            f"the prompt has {longest:,} tokens with its chat template, and the model reads "
            f"{max_seq_len:,}: {advice}"
        )

    def _max_seq_len(self, seq_len: int | None) -> int:
        """Return the longest input that the model is given."""
        if seq_len is None:
            return self._loaded.max_seq_len
        seq_len, context = as_count("seq_len", seq_len), context_of(self.model)
        if context and seq_len > context:
            raise ShardmillError(
                f"{named('seq_len', seq_len)} is beyond {self._name}'s context of {context}"
            )
        return seq_len

    @contextmanager
    def _running_on(self, device: Device, batch_flag: str) -> Iterator[None]:
        """Move the model there. `batch_flag` is the one to lower if memory runs out."""
        try:
            with evaluating(self.model.to(device.torch_device)), device.autocast():
                yield
        except torch.OutOfMemoryError:
            raise ShardmillError(
                f"the {device.name} ran out of memory: lower {batch_flag} or {named('seq_len')}, "
                f"or give {named('device', 'cpu')}"
            ) from None


def _texts(keyword: str, value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(each, str) for each in texts):
        raise SettingError(f"{named(keyword)} takes text")
    return texts
