"""transformers' `Trainer`, reading from a `Loader`."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from shardmill.console import say_once
from shardmill.errors import SettingError
from shardmill.loader.adapters.hf_inputs import check_model, model_inputs
from shardmill.loader.base import BaseLoader
from shardmill.loader.batch import Batch

_STATE_KEY = "shardmill.Loader"  # its key among the stateful_callbacks of trainer_state.json


class TransformersTrainer(Trainer):
    """`transformers.Trainer`, whose `train_dataset` and `eval_dataset` may each be a `Loader`.

    It takes the same arguments. Each rank gets its rows, attention stays within documents, the
    loss is the mean over the targets of a whole step, and checkpoints hold the loader's state.

    >>> import shardmill, transformers
    >>> config = transformers.LlamaConfig(
    ...     vocab_size=512, hidden_size=64, intermediate_size=64, num_hidden_layers=1
    ... )
    >>> trainer = shardmill.TransformersTrainer(
    ...     transformers.LlamaForCausalLM(config),
    ...     transformers.TrainingArguments("runs/llama", max_steps=10, disable_tqdm=True),
    ...     eval_dataset=shardmill.Loader("shards/web", split="val", seq_len=64, epochs=1),
    ... )
    >>> trainer.evaluate()["eval_loss"] > 0  # doctest: +ELLIPSIS
    {...True
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._state_callback = _StateCallback()
        # It must run first, because another callback may save a checkpoint.
        self.callback_handler.callbacks.insert(0, self._state_callback)
        self._is_model_checked = self._packs_conversations = self._shares_rows = False
        self._eval_sums: list[torch.Tensor] = []  # (summed loss, targets) of each batch
        given = self.eval_dataset
        for dataset in given.values() if isinstance(given, dict) else [given]:
            if isinstance(dataset, BaseLoader):  # find a mistake now, not at the first evaluation
                self._set_up_for_evaluation(dataset)

    def get_train_dataloader(self) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, BaseLoader):
            self._state_callback.follow(None)
            return super().get_train_dataloader()
        self._set_up(loader)
        self._match_batch_size(loader)
        self._state_callback.follow(loader)
        return _Inputs(loader, self.model)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Inputs):
            return dataloader  # it has loaded its state, so there is nothing to skip
        return super().get_resumed_dataloader(dataloader, num_batches)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if "shift_labels" not in inputs or num_items_in_batch is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if not self._is_model_checked:
            self._check_model(model)
            self._is_model_checked = True
        targets = torch.as_tensor(num_items_in_batch)
        # Under a chat mask a step may have no target, and 0 / 0 would ruin the weights.
        result = super().compute_loss(model, inputs, return_outputs, targets.clamp(min=1))
        if return_outputs and not model.training:
            self._eval_sums.append(torch.stack([result[0].detach() * targets, targets]).float())
        return result

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        self._eval_sums = []
        is_before_training = not self.accelerator._models
        output = super().evaluation_loop(dataloader, *arguments, **keywords)
        if is_before_training:
            self._forget_preparation()
        if isinstance(dataloader, _Inputs) and self._eval_sums:
            # Trainer takes the mean over batches, which hold different numbers of targets.
            loss, targets = self.accelerator.reduce(torch.stack(self._eval_sums).sum(0)).tolist()
            key = keywords.get("metric_key_prefix", "eval") + "_loss"
            output.metrics[key] = loss / targets if targets else float("nan")
        return output

    def _inner_training_loop(self, batch_size: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Keep Trainer from skipping batches, even if it has no `get_resumed_dataloader`.

        Such older releases obey only `ignore_data_skip`, so we set that. They have read it by
        `on_train_begin`, where we restore the user's value before anything logs or saves it.
        """
        given = self._state_callback.ignore_data_skip = self.args.ignore_data_skip
        has_hook = hasattr(Trainer, "get_resumed_dataloader")
        if isinstance(self.train_dataset, BaseLoader) and not has_hook:
            self.args.ignore_data_skip = True
        try:
            return super()._inner_training_loop(batch_size, *arguments, **keywords)
        finally:
            self.args.ignore_data_skip = given

    def _get_dataloader(self, dataset: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(dataset, BaseLoader):
            return super()._get_dataloader(dataset, *arguments, **keywords)
        self._set_up_for_evaluation(dataset)
        return _Inputs(dataset.from_start(), self.model)

    def _forget_preparation(self) -> None:
        """Let `train` wrap the model in DDP, which averages the ranks' gradients.

        Evaluation prepares the model without DDP, and accelerate never prepares a model twice.
        """
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self.accelerator.num_processes > 1 and not is_sharded:
            self.accelerator._models.clear()
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.model

    def _check_model(self, model: Any) -> None:
        """Refuse, or point out, a model that lets packed documents attend to each other."""
        name = type(self.accelerator.unwrap_model(model)).__name__
        is_mixed_precision = self.args.bf16 or self.args.fp16
        if check_model(model, name, self.args.device, is_mixed_precision):
            return
        problem = f"{name} does not keep packed documents apart: each sees those before it"
        if self._packs_conversations:
            raise SettingError(
                f"{problem}. For conversations, give the Loader packing='one-per-row', or use an "
                "architecture that masks by position_ids, such as Llama"
            )
        if self._shares_rows:
            say_once(f"{problem} in its row, as in GPT-2's training")

    def _set_up(self, loader: BaseLoader) -> None:
        """Refuse settings that would spoil the loader's batches, and give the loader its rank."""
        self._packs_conversations |= loader.packs_conversations_by_default
        self._shares_rows |= loader.shares_rows
        if self.args.n_gpu > 1:
            raise SettingError("DataParallel would cut cu_seqlens apart: launch with torchrun")
        if self.label_smoother is not None or self.compute_loss_func is not None:
            raise SettingError(
                "label_smoothing_factor and compute_loss_func would lose the last target of each "
                'row: leave them out, or override compute_loss and use inputs["shift_labels"]'
            )
        if not self.model_accepts_loss_kwargs:
            raise SettingError(
                f"{type(self.model).__name__} takes no shift_labels and num_items_in_batch: use a "
                "causal language model that passes its **kwargs on to its loss_function"
            )
        accelerator = self.accelerator
        config = getattr(accelerator, "parallelism_config", None)
        is_model_parallel = self.get_tp_size() > 1 or (config and config.non_data_parallel_size > 1)
        if not is_model_parallel:
            loader.take_rank(accelerator.process_index, accelerator.num_processes, "Trainer")
        elif not loader.shape.has_rank:
            raise SettingError(
                "with tensor or context parallelism, several processes need the same rows: give "
                "the Loader the rank= and world_size= of the data-parallel group"
            )

    def _set_up_for_evaluation(self, loader: BaseLoader) -> None:
        if loader.is_endless:
            raise SettingError("the Loader to evaluate on never ends: give it epochs=1")
        self._set_up(loader)
        if loader.shape.batch_size % loader.shape.world_size:
            raise SettingError(
                "Trainer evaluates with the same number of rows on each rank: make the Loader's "
                f"batch_size a multiple of {loader.shape.world_size}"
            )

    def _match_batch_size(self, loader: BaseLoader) -> None:
        """Give Trainer the loader's batch size, which it needs for its speeds and for DeepSpeed."""
        shape, given = loader.shape, self.args.per_device_train_batch_size
        rows = -(-shape.batch_size // shape.world_size)
        if given == rows:
            return
        if given != TrainingArguments.per_device_train_batch_size:
            raise SettingError(
                f"per_device_train_batch_size is {given}, but the Loader's batch_size of "
                f"{shape.batch_size} gives each rank {rows} rows. Leave the former out, or make "
                f"batch_size {given * shape.world_size}"
            )
        if shape.rank == 0:
            say_once(f"per_device_train_batch_size is {rows}, to suit the Loader's batch_size")
        self.args.per_device_train_batch_size = self._train_batch_size = rows


class _Inputs:
    """Yields a loader's batches as a model's arguments. It does not start over at the end."""

    def __init__(self, loader: BaseLoader, model: Any) -> None:
        self._loader, self._vocab_size = loader, math.inf
        with contextlib.suppress(AttributeError, NotImplementedError):  # not every model has them
            self._vocab_size = model.get_input_embeddings().num_embeddings

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._checked, iter(self._loader.__next__, None))

    def _checked(self, batch: Batch) -> dict[str, Any]:
        if (largest := int(batch.x.max())) >= self._vocab_size:
            raise SettingError(
                f"the data holds id {largest:,}, beyond the model's vocabulary of "
                f"{self._vocab_size:,}: convert it with `shardmill retokenize`"
            )
        return model_inputs(batch)


class _StateCallback(TrainerCallback):
    """Keeps the loader's state in Trainer's own, so that both are saved in one file."""

    _loader: BaseLoader | None = None
    ignore_data_skip = False  # as the user gave it

    def follow(self, loader: BaseLoader | None) -> None:
        """Save this loader's state from now on. A new run restarts from the state it has now."""
        if loader is not self._loader:
            self._loader = loader
            self._initial_state = None if loader is None else loader.state_dict()

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        args.ignore_data_skip = self.ignore_data_skip
        if self._loader is None:
            return
        saved = None if args.ignore_data_skip else state.stateful_callbacks.get(_STATE_KEY)
        if saved is None and state.global_step and not args.ignore_data_skip:
            raise SettingError(
                "the checkpoint has no state of a Loader, since TransformersTrainer did not write "
                "it: to start the data afresh, give ignore_data_skip=True"
            )
        self._loader.load_state_dict(saved or self._initial_state)

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self._loader is not None:
            state.stateful_callbacks[_STATE_KEY] = self._loader.state_dict()
