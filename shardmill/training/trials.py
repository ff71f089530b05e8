"""Trial passes, which find the micro-batch that fits and whether the model compiles.

A trial runs on made-up tokens and changes nothing that is trained. It also makes no collective
call, so a rank can fail at any point of it and still meet the others to say so.
"""

import enum
import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint as recompute

from shardmill.console import say
from shardmill.evals.loss import held_out_loss
from shardmill.model.any_model import keeping_state
from shardmill.model.device import is_out_of_memory
from shardmill.model.gpt import GPT
from shardmill.model.hf.transformers_class import layers_of
from shardmill.model.objective import ModelBatch, Objective
from shardmill.training.config.plan import TrainPlan
from shardmill.training.distributed import local_tensor, working_alone
from shardmill.training.machine import describe_passes
from shardmill.training.optim.muon import Muon

_MARGIN = 0.03  # of a GPU's memory is left over, for fragmentation and for NCCL


class Trouble(enum.IntEnum):
    """What came of a trial. All ranks act on the largest."""

    NONE = 0
    MEMORY = 1
    COMPILER = 2


class Trials:
    """Works through the plan's attempts, and leaves the one that works in its settings."""

    def __init__(
        self, plan: TrainPlan, wrapped: nn.Module, objective: Objective, optimizers: list[Optimizer]
    ) -> None:
        self._plan, self._settings, self._ranks = plan, plan.settings, plan.ranks
        self._wrapped, self._objective, self._optimizers = wrapped, objective, optimizers
        self._attempts = list(plan.memory.attempts)
        self._compiled: ExitStack | None = None  # closing it undoes the compilation
        self._compile_fault: str | None = None
        self._is_checkpointing = False
        self._reserved: list[Tensor] = []
        # One uncompiled process on a CPU seldom fails and can recover, so it spares that pass.
        ranks = plan.ranks
        self._tries_training = ranks.device.is_cuda or ranks.is_distributed or plan.settings.compile

    def run(self) -> None:
        """Find the first attempt with which every rank can train and validate."""
        self._search(Trouble.NONE)

    def recover(self, error: Exception) -> Callable[[], None]:
        """Return what to call after a real pass has failed, or raise if nothing would help.

        The call is left to the caller, since `error` holds on to the memory of that pass.
        """
        if self._ranks.is_distributed:  # the other ranks are already inside a collective
            raise error
        is_compilers = isinstance(error, torch._dynamo.exc.TorchDynamoException)
        if not is_compilers and not is_out_of_memory(error):
            raise error
        return partial(self._search, self._classify(error))

    def release(self) -> None:
        """Hand the memory that was kept for the optimizers' state over to them."""
        self._reserved.clear()

    def close(self) -> None:
        """Leave the model uncompiled."""
        if self._compiled:
            self._compiled.close()

    def _search(self, trouble: Trouble) -> None:
        settings, ranks = self._settings, self._ranks
        was_compiled, shown = settings.compile, describe_passes(settings, ranks)
        while True:
            if trouble:
                self._give_way(trouble)
            vars(settings).update(self._attempts[0]._asdict())
            if not (trouble := Trouble(int(ranks.max(self._try())))):
                break
        if was_compiled and not settings.compile and ranks.is_main:
            fault = self._compile_fault or "on another rank"
            say(f"torch.compile failed, so training goes on uncompiled ({fault})")
        if (passes := describe_passes(settings, ranks)) != shown and ranks.is_main:
            say(f"the memory of the {ranks.device.name} allows {passes}")

    def _give_way(self, trouble: Trouble) -> None:
        self._tries_training = True
        if trouble is Trouble.COMPILER:
            self._settings.compile = False
            self.close()
        elif len(self._attempts) > 1:
            del self._attempts[0]
        else:
            raise torch.OutOfMemoryError
        self._objective.zero_grad()
        self.release()
        gc.collect()
        torch.cuda.empty_cache()

    def _try(self) -> Trouble:
        objective, trouble = self._objective, Trouble.NONE
        quiet = _quiet_compiler() if self._settings.compile else nullcontext()
        with quiet, keeping_state(objective), working_alone(self._wrapped):
            try:
                self._prepare_model()
                self._make_passes()
            except Exception as error:
                trouble = self._classify(error)
        objective.zero_grad()
        torch.cuda.empty_cache()
        return trouble

    def _classify(self, error: Exception) -> Trouble:
        """Blame the compiler for any error. One of the model's own comes again without it."""
        if is_out_of_memory(error):
            return Trouble.MEMORY
        if not self._settings.compile:
            raise error
        cause = getattr(error, "inner_exception", error)
        first_line = str(cause).strip().partition("\n")[0]
        self._compile_fault = f"{type(cause).__name__}: {first_line[:200]}"
        return Trouble.COMPILER

    def _prepare_model(self) -> None:
        settings, model = self._settings, self._objective.model
        if settings.activation_checkpointing and not self._is_checkpointing:
            self._is_checkpointing = True
            if isinstance(model, GPT):
                model.checkpoint_activations = True
            for layer in layers_of(model):
                layer.forward = partial(recompute, layer.forward, use_reentrant=False)
        if settings.compile and self._compiled is None:
            self._compiled = ExitStack()
            self._objective.compile_parts(self._ranks.device, self._compiled)

    def _make_passes(self) -> None:
        """Make a step's largest pass and a validation's, beside all else that memory will hold."""
        device = self._ranks.device
        batch, margin = self._made_up_batch(), self._reserve() if device.is_cuda else None
        if self._tries_training:
            self._forward_backward(batch)
        held_out_loss(self._objective, [replace(batch, draws=None)], device)
        del margin

    def _forward_backward(self, batch: ModelBatch) -> None:
        settings, device, objective = self._settings, self._ranks.device, self._objective
        if self._ranks.grad_accum_steps(settings.batch_size, settings.micro_batch_size) > 1:
            for parameter in objective.parameters():  # as an earlier pass would have left them
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        with objective.attention_kernels():
            with device.autocast():
                loss, _ = objective(**batch.map(device.put))
            loss.backward()
        objective.zero_grad()

    def _reserve(self) -> Tensor:
        """Take the memory of the state that the first update will make, and return a margin.

        The last attempt is spared whatever is a guess, so that no guess can refuse a model.
        """
        device, may_guess = self._ranks.device, len(self._attempts) > 1
        for optimizer in self._optimizers if may_guess or not self._plan.optimizer else ():
            moments = 1 if isinstance(optimizer, Muon) else 2
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            new = [p for p in parameters if p.requires_grad and not optimizer.state.get(p)]
            self._reserved += [torch.empty_like(local_tensor(p)) for p in new * moments]
        size = int(_MARGIN * device.memory) if may_guess else 0
        return torch.empty(size, dtype=torch.uint8, device=device.torch_device)

    def _made_up_batch(self) -> ModelBatch:
        settings = self._settings
        x = torch.zeros(settings.micro_batch_size, settings.seq_len, dtype=torch.int64)
        positions = x + torch.arange(settings.seq_len) if settings.document_mask else None
        draws = x.float() if settings.optimizer == "sophia" else None  # its extra pass takes more
        return ModelBatch(x, x.clone(), positions, draws)


@contextmanager
def _quiet_compiler() -> Iterator[None]:
    """Hold back the pages that the compiler logs, unless TORCH_LOGS asks for them."""
    before = logging.root.manager.disable
    if "TORCH_LOGS" not in os.environ:
        logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
