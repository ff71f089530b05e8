"""From the settings that were given to a complete, checked plan."""

import math
import operator
import os
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import nn

from shardmill.console import plural, short
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.evals.tasks import TASKS, EvalTask, read_tasks
from shardmill.loader.schedule import parse_schedule
from shardmill.model.any_model import context_of, masks_documents
from shardmill.model.config import PRESETS, GPTConfig
from shardmill.model.gpt import GPT
from shardmill.model.hf.files import is_run
from shardmill.model.hf.load import has_rows_for
from shardmill.model.hf.transformers_class import describe_class, layers_of
from shardmill.model.weights import is_stock
from shardmill.tokenizer.loading.lookup import builtin_name
from shardmill.training.checkpoint import run_folder
from shardmill.training.checkpoint.files import FORMAT_VERSION, find_checkpoint, open_checkpoint
from shardmill.training.checkpoint.init_weights import (
    digest_of,
    move_weights,
    open_base,
    tokenizer_name,
)
from shardmill.training.checkpoint.lineage import lineage_of
from shardmill.training.config import defaults
from shardmill.training.config import new_length as extending
from shardmill.training.config.mix_history import Mix, describe_changes
from shardmill.training.config.options import FROM_PYTHON, NEEDS, SHAPE, TABLE_DECAYS, Settings
from shardmill.training.config.settings_file import make_record, record_toml
from shardmill.training.costs import Costs, costs_of_config, costs_of_module
from shardmill.training.data.opening import choose_weights, open_corpus
from shardmill.training.data.shard_check import ShardCheck
from shardmill.training.distributed import Ranks
from shardmill.training.extras.curriculum import make_curriculum
from shardmill.training.machine import choose_machine, describe_machine, move_module
from shardmill.training.optim import OwnOptimizer

_LONGEST_GROWN_CONTEXT = 8192
_OF_OUR_OPTIMIZERS = (
    *("lr", "embedding_lr_mult", "head_lr_mult", "vector_lr_mult", "betas"),
    *("weight_decay", *TABLE_DECAYS, "decay_all"),
)


class TrainPlan:
    """Completes `settings` in place. Nothing is written, and no preset's model is allocated."""

    config: GPTConfig | None  # None for a module that a config would not rebuild
    costs: Costs

    def __init__(
        self,
        settings: Settings,
        folder: Path | None,
        ranks: Ranks,
        module: nn.Module | None,
        optimizer: OwnOptimizer | None,
        resume_from: str | None = None,
        file_defaults: Collection[str] = (),
    ) -> None:
        """`file_defaults` are those of `settings` that another run chose, and not the user."""
        self.settings, self.ranks, self.module, self.optimizer = settings, ranks, module, optimizer
        init_as_typed, corpus = settings.init, None
        settings.init, settings.tokenizer = _located(settings.init), _located(settings.tokenizer)
        self.init_digest = digest_of(settings.init)
        if folder is None:
            corpus = open_corpus(settings)
            folder = run_folder.default_folder(corpus, init_as_typed, self.init_digest)
        self.folder, self.checkpoint = folder, find_checkpoint(folder)
        if not self.checkpoint:
            run_folder.refuse_foreign_files(folder)
        self.parent = self.checkpoint and self.checkpoint.state.get("parent")
        self.earlier_run = folder  # that has the checkpoint, and the logs up to it
        if resume_from is not None:
            run_folder.refuse_other_parent(self.checkpoint, folder, resume_from)
        if resume_from is not None and not self.checkpoint:
            self.checkpoint = open_checkpoint(resume_from)
            self.parent, self.earlier_run = os.path.realpath(resume_from), self.checkpoint.run
        typed = settings.given().keys() - file_defaults
        self._chosen_by_user = extending.chosen_by_user(typed, self.checkpoint)
        if self.checkpoint:
            run_folder.resume_settings(
                self.checkpoint, self.earlier_run, settings, self.init_digest
            )
            self.init_digest = self.checkpoint.state.get("init")
        self._check_objects()
        self.corpus = corpus or open_corpus(settings)
        self.init = open_base(settings.init) if settings.init and not self.checkpoint else None
        self._match_vocabulary()
        self.transformers_config = self._adopt_transformers_class()

        self._choose_shape()
        before = self.checkpoint.state if self.checkpoint else {}
        self.first_version: int = before.get("first_version", FORMAT_VERSION)
        files = self.corpus.check_files() if settings.verify is not False else []
        known, step = before.get("shard_checksums", {}), before.get("step", 0)
        self.shard_check = ShardCheck(files, known, ranks, seed=step)
        self.corpus.prepare(self.first_version)
        self.corpus.require_targets()
        self.corpus.measure_rows()
        choose_weights(self.corpus, before)
        defaults.choose_batch(settings, self.costs, ranks, self.corpus)
        self._length_reason: str | None = None
        self.curriculum = make_curriculum(settings, self.corpus)
        settings.steps = self.curriculum.steps if self.curriculum else self._count_steps()
        vars(settings).update(tokens=None, epochs=None)
        if self.checkpoint and self.curriculum:
            run_folder.refuse_changes(self.checkpoint, settings, also=("steps", "batch_size"))
        if self.checkpoint:
            extending.forget_derived(settings, self._chosen_by_user, self.checkpoint)
        # transformers notes where a model came from.
        is_pretrained = bool(settings.init or getattr(module, "name_or_path", None))
        defaults.choose_learning(settings, self.costs.width, is_pretrained)
        for name, (other, values) in NEEDS.items():
            if name in settings.given() and getattr(settings, other) not in values:
                needed = f"{named(other)} {' or '.join(values)}"
                raise SettingError(f"{named(name)} needs {needed}: add or drop one")
        self.memory = choose_machine(settings, self.costs, ranks, self.module is None)
        defaults.choose_output(settings, sum(self.corpus.is_used))
        self.tasks = self._read_tasks()
        if self.module is None:
            settings.set_defaults(**{name: getattr(self.config, name) for name in SHAPE})

        self.tokens_per_step = settings.batch_size * settings.seq_len
        left = (settings.steps - step) * self.tokens_per_step
        self.run_tokens = max(before.get("tokens", 0) + left, self.tokens_per_step)
        self._choose_mix()
        if not settings.keep_val_copies:
            self.corpus.leave_out_val_copies(ranks, before.get("val_copies", {}))
        self.is_sharded = ranks.is_distributed and settings.parallel == "fsdp"
        earlier = self.checkpoint or self.init
        self.base = self.init.base if self.init else before.get("base")
        self.lineage = before.get("lineage")
        if self.init:
            self.lineage = lineage_of(settings.init, self.init)._asdict()
        self.max_seq_len = max(settings.seq_len, earlier.max_seq_len if earlier else 0)

    def mix_history(self) -> dict[str, Any]:
        """For a checkpoint and the trace, where the settings do not tell it."""
        if self._is_as_given:
            return {}
        return {"mix": {"keys": self.mix.keys, **self.mix.as_settings(self._kind)}}

    @property
    def defaults(self) -> list[str]:
        """The settings that the trainer chose."""
        return [name for name in self.settings.given() if name not in self._chosen_by_user]

    @cached_property
    def record(self) -> dict[str, Any]:
        return make_record(self.corpus, self.init_digest)

    def settings_toml(self) -> str:
        settings = self.settings.to_toml(**self.mix.as_settings(self._kind))
        defaults = self.defaults if self.first_version > 2 else None
        return settings + record_toml(self.record, self.settings, defaults)

    def describe(self) -> str:
        settings, config, corpus, ranks = self.settings, self.config, self.corpus, self.ranks
        costs, tokens, lines = self.costs, self.run_tokens, [*corpus.notes]

        def add(label: str, *facts: object) -> None:
            lines.append(f"{label:<10}{', '.join(str(fact) for fact in facts if fact)}")

        add("run", self.folder, self.checkpoint and f"which is at step {self.checkpoint.step:,}")
        drawn = dict(zip(self.mix.keys, self.mix.schedule.tokens_until(tokens), strict=True))
        shares = [drawn[key] / tokens for key in corpus.keys]
        padded = sum(map(operator.truediv, shares, corpus.fill)) + 1 - sum(shares)
        for number, (name, key) in enumerate(zip(corpus.names, corpus.keys, strict=True)):
            size, about = corpus.sizes[number], "" if corpus.has_exact_sizes else "about "
            share = f"{drawn[key] / tokens:.1%} of the mix, " if len(corpus.names) > 1 else ""
            epochs = f"{drawn[key] / padded / size:.3g} epochs"
            add("data", f"{name}: {share}{about}{short(size)} tokens", epochs)
        for number, left_out in corpus.cut.items():
            add("cut", f"{corpus.names[number]}: {left_out.describe(settings.seq_len)}")
        for line in describe_changes(self.mix, tokens):
            add("mix", line)
        for line in corpus.copy_search.describe() if corpus.copy_search else ():
            add("val", line)
        name = settings.init or settings.model
        if self.module is not None:
            name = f"{settings.init}, as " * bool(settings.init) + type(self.module).__name__
        shape = config and f"{plural(config.layers, 'layer')} of width {config.width}"
        parameters = f"{name}: {costs.parameters:,} parameters"
        add("model", parameters, shape, f"vocabulary {costs.vocab_size:,}")
        batch = f"{settings.steps:,} of {settings.batch_size} x {settings.seq_len}"
        mask = ", with the document mask" if settings.document_mask else ""
        add("steps", f"{batch} ({settings.packing}{mask})", f"{short(tokens)} tokens in all")
        if self._length_reason:
            add(
                "length",
                f"{self._length_reason}: {named('steps')}, {named('tokens')} or {named('epochs')} "
                "sets another",
            )
        if pool := self.curriculum and self.curriculum.pool_size:
            repeats = settings.steps * settings.batch_size / pool
            add("order", f"lfr: {repeats:.1f} passes over {pool:,} blocks")
        optimizer = f"{settings.optimizer}, lr {settings.lr:g}" if settings.lr else "your own"
        warmup = f"{plural(settings.warmup, 'step')} of warm-up"
        add("optimizer", optimizer, warmup, f"then {settings.schedule}")
        if settings.eval_every:
            add("tasks", self._when_taken(settings.eval_every, "evaluate", *self.tasks))
        if settings.sample_every:
            add("samples", self._when_taken(settings.sample_every, "generate"))
        add("device", *describe_machine(settings, ranks, self.memory))
        if self.checkpoint:
            lines += extending.describe_new_length(
                settings, self.defaults, self.checkpoint, self.folder
            )
        return "\n".join(lines)

    def _when_taken(self, every: int, command: str, *names: str) -> str:
        """Of tasks or samples. `command` gives them for a finished run."""
        steps, saved = self.settings.steps, self.checkpoint
        if saved and saved.step >= steps and not saved.state.get("owes_validation"):
            return f"no step is left to take them at: use `shardmill {command}`"
        when = f"every {plural(every, 'step')}, and at the end" if every < steps else "at the end"
        return ", ".join([*names, when])

    def _check_objects(self) -> None:
        """What was given as an object must be there, and leaves some settings nothing to set."""
        settings, module = self.settings, self.module
        for name, own, moot in [
            ("model", module, [*settings.shape, "depth"]),
            ("optimizer", self.optimizer, _OF_OUR_OPTIMIZERS),
        ]:
            if getattr(settings, name) == FROM_PYTHON and own is None:
                raise ShardmillError(
                    f"the {name} of {self.folder} is one that was made in Python: "
                    f"pass it to `shardmill.train` as {name}=..."
                )
            if own is not None and (clash := [key for key in moot if key in settings.given()]):
                raise SettingError(
                    f"{named(clash[0])} does nothing to your own {name}: set it there"
                )
        if module is not None and settings.parallel == "fsdp":
            raise SettingError(
                f"{named('parallel', 'fsdp')} is for presets and {named('init')}. Your own model "
                "gets ddp",
                "parallel",
            )
        if settings.activation_checkpointing and not isinstance(module, GPT | None):
            raise SettingError(
                f"{named('activation_checkpointing')} is for our GPT: set it in your model",
                "activation_checkpointing",
            )

    def _read_tasks(self) -> dict[str, EvalTask]:
        settings = self.settings
        for name in ("eval_every", "eval_limit"):
            if getattr(settings, name) and not settings.has_tasks:
                raise SettingError(
                    f"{named(name)} needs {named('lambada')}, {named('hellaswag')} or "
                    f"{named('task')}",
                    "lambada",
                )
        if (settings.eval_every or settings.sample_every) and not self.corpus.tokenizer:
            raise SettingError(
                f"tasks and samples are text, so they need {named('tokenizer')}", "tokenizer"
            )
        for name in settings.given().keys() & TASKS:
            setattr(settings, name, os.path.abspath(getattr(settings, name)))
        if settings.task:
            settings.task = tuple(map(os.path.abspath, settings.task))
        if not settings.eval_every:
            return {}
        try:
            return read_tasks(settings.given(), settings.task or (), settings.eval_limit)
        except FileNotFoundError as error:
            raise ShardmillError(
                f"there is no {error.filename}: give the task's path, or {named('eval_every', 0)}"
            ) from None

    def _match_vocabulary(self) -> None:
        settings, corpus = self.settings, self.corpus
        name = str(self.folder) if self.checkpoint else settings.init
        if settings.new_vocabulary and not settings.init:
            raise SettingError(
                f"{named('new_vocabulary')} needs {named('init')}: a preset takes the data's "
                "anyway",
                "new_vocabulary",
            )
        if settings.new_vocabulary and self.init and self.init.vocabulary != corpus.vocabulary:
            self.init, note = move_weights(self.init, name, corpus.tokenizer)
            corpus.notes.append(note)
        trained = self.checkpoint or self.init
        if trained and trained.vocabulary and corpus.vocabulary not in (None, trained.vocabulary):
            convert = f"`shardmill retokenize {corpus.locations[0]} DST {tokenizer_name(name)}`"
            advice = f"give {named('tokenizer')} {tokenizer_name(name)}"
            advice = f"convert it with {convert}" if settings.shards else advice
            advice += f", or move the model to it with {named('new_vocabulary')}" * (
                not self.checkpoint
            )
            raise ShardmillError(f"the data's vocabulary is not that of {name}: {advice}")

    def _adopt_transformers_class(self) -> dict[str, Any] | None:
        """Such weights train as a user's module does. Returns the config that rebuilds it."""
        if self.checkpoint and self.checkpoint.state.get("transformers"):
            self.module = self.checkpoint.load_model()
        elif self.init and not isinstance(self.init.model, GPT):
            self.module = self.init.model
        else:
            return None
        settings, kind = self.settings, type(self.module).__name__
        for name in [*settings.shape, *settings.given().keys() & {"depth"}]:
            raise SettingError(f"{named(name)} is for our GPT, and this is a {kind}: leave it out")
        if not layers_of(self.module):
            if settings.activation_checkpointing:
                raise SettingError(
                    f"a {kind} has no {named('activation_checkpointing')}: leave it out",
                    "activation_checkpointing",
                )
            settings.activation_checkpointing = False
        return describe_class(self.module)

    def _choose_shape(self) -> None:
        """That of the batch and of the model, and what they cost."""
        settings, corpus, ranks, module = self.settings, self.corpus, self.ranks, self.module
        config: GPTConfig | None
        if module is None:
            config = self.config = self._choose_config()
        else:
            move_module(module, ranks.device)
            lengths = context_of(module) or 1024, context_of(module) or 1024
            can_mask = partial(masks_documents, module, ranks.device)
            defaults.choose_rows(settings, *lengths, ranks.device, corpus, can_mask)
            config = self.config = module.config if is_stock(module) else None
            saved = self.checkpoint and self.checkpoint.state["model"] and self.checkpoint.config
            if self.checkpoint and saved and config not in (None, saved):
                self.checkpoint.refuse(f"its model had another config, {saved}")
        context = config.context if config else context_of(module)
        if context and settings.seq_len > context:
            can_grow = module is None and config and config.positions == "rope"
            raise ShardmillError(
                (
                    f"{named('seq_len', settings.seq_len)} is beyond the model's context of "
                    f"{context}: lower it"
                )
                + (f", or raise {named('context')}" if can_grow else "")
            )
        if config:
            self.costs = costs_of_config(config, settings.seq_len, ranks.device)
        elif module is not None:
            self.costs = costs_of_module(module, settings, ranks.device)
        if settings.vocab_size not in (None, size := self.costs.vocab_size):
            raise SettingError(
                f"{named('vocab_size')} is not the model's, which is {size:,}", "vocab_size"
            )
        if not corpus.tokenizer or (settings.init and has_rows_for(corpus.tokenizer, size)):
            return
        if size < (needed := corpus.tokenizer.vocab_size):
            grow = f"raise {named('vocab_size')}" if module is None else "give it more"
            raise ShardmillError(
                f"the model's {size:,} tokens are fewer than the data's {needed:,}: "
                f"{grow}, or use `shardmill retokenize`"
            )

    def _choose_config(self) -> GPTConfig:
        """A preset fits the data. Trained weights fix all but dropout and RoPE's range."""
        settings, corpus, shape = self.settings, self.corpus, self.settings.shape
        defaults.choose_model(settings, self.ranks.device, corpus)
        trained = self.checkpoint or (self.init and self.init.model)
        base = trained.config if trained else PRESETS[settings.model]
        if not trained:
            shape = defaults.shape_by_depth(settings) | shape
        context = shape.get("context", base.context)
        longest = context if trained or "context" in settings.shape else _LONGEST_GROWN_CONTEXT
        defaults.choose_rows(settings, context, longest, self.ranks.device, corpus)
        if not trained:
            vocab_size = settings.vocab_size or (corpus.tokenizer or base).vocab_size
            context = settings.shape.get("context", max(context, settings.seq_len))
            return replace(base, **shape | {"context": context, "vocab_size": vocab_size})
        free = {"dropout", "rope_base"} | ({"context"} if base.positions == "rope" else set())
        for name, value in shape.items():
            if name not in free and value != (own := getattr(base, name)) and (value or own):
                raise ShardmillError(
                    f"{named(name)} {value} does not "
                    f"fit the weights of {named('init')}, which have "
                    f"{own}: leave it out"
                )
        return replace(base, **shape)

    def _choose_mix(self) -> None:
        settings, corpus = self.settings, self.corpus
        schedule = parse_schedule(corpus.weights, settings.mix_entries, self.run_tokens)
        self.mix = given = Mix(corpus.keys, corpus.locations, schedule)
        if state := self.checkpoint.state if self.checkpoint else {}:
            self.mix = given.after(state, corpus.moved_keys(state["loader"]))
        self._kind, self._is_as_given = "shards" if settings.shards else "text", self.mix == given
        resolved = Settings(**given.as_settings(self._kind))
        vars(settings).update({"mix_schedule": None} | vars(resolved))
        corpus.follow(self.mix)
        if self.mix.keys != given.keys:  # one is left out, which even a dry run may have to refuse
            with corpus.loader(self.ranks, None) as loader:
                loader.load_state_dict(state["loader"])
        first = zip(self.mix.keys, self.mix.locations, self.mix.schedule.shares_at(0), strict=True)
        corpus.notes += [
            f"val_loss no longer counts {location}: to keep it in, give it weight 0"
            for key, location, share in first
            if share and key not in given.keys
        ]

    def _count_steps(self) -> int:
        settings, corpus, resumed = self.settings, self.corpus, self.checkpoint
        if settings.steps:
            return settings.steps
        if not settings.has_length:  # a resumed run always has one
            device = self.ranks.device
            steps, self._length_reason = defaults.choose_steps(settings, self.costs, device, corpus)
            return steps
        per_step = settings.batch_size * settings.seq_len
        steps = math.ceil((settings.tokens or settings.epochs * corpus.epoch_tokens) / per_step)
        if resumed and resumed.state["tokens"] != resumed.step * per_step:
            left = (settings.tokens or steps * per_step) - resumed.state["tokens"]
            return max(resumed.step + math.ceil(left / per_step), 1)  # the batch had another size
        return steps


def _located(name: Any) -> Any:
    """A built-in name stays one, even beside a folder of that name, unless that is a model."""
    if not name or not Path(name).exists():
        return name
    is_model = is_run(name) or Path(name, "config.json").is_file()
    return name if builtin_name(name) and not is_model else str(Path(name).resolve())
