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
from shardmill.training.config.run_config import RunConfig
from shardmill.training.distributed import Ranks, local_tensor, working_alone
from shardmill.training.optim.muon import Muon

_MARGIN = 0.03  # of a GPU's memory is left over, for fragmentation and for NCCL


class Trouble(enum.IntEnum):
    """What came of a trial. All ranks act on the worst that any of them had."""

    NONE = 0
    MEMORY = 1
    COMPILER = 2


class Trials:
    """Tries the plan's attempts in turn. `passes` is the one that works."""

    def __init__(
        self,
        config: RunConfig,
        ranks: Ranks,
        objective: Objective,
        wrapped: nn.Module,
        optimizers: list[Optimizer],
    ) -> None:
        """`wrapped` is the objective inside DDP, or else the objective itself."""
        self._config, self._ranks = config, ranks
        self._wrapped, self._objective, self._optimizers = wrapped, objective, optimizers
        self.passes, self._attempts = config.memory.guess, list(config.memory.attempts)
        self._compiled: ExitStack | None = None  # closing it undoes the compilation
        self._compile_fault: str | None = None
        self._is_checkpointing = False
        self._reserved: list[Tensor] = []
        # One uncompiled process on a CPU seldom fails, and can recover, so it skips that trial.
        self._tries_training = ranks.device.is_cuda or ranks.is_distributed or self.passes.compile

    def run(self) -> None:
        """Find the first attempt with which every rank can train and validate."""
        self._search(Trouble.NONE)

    def recover(self, error: Exception) -> Callable[[], None]:
        """Return what to call after a real pass has failed, or raise if nothing would help.

        The caller makes that call after its `except`, since `error` holds the pass's memory.
        """
        if self._ranks.is_distributed:  # the other ranks are already inside a collective
            raise error
        is_from_compiler = isinstance(error, torch._dynamo.exc.TorchDynamoException)
        if not is_from_compiler and not is_out_of_memory(error):
            raise error
        return partial(self._search, self._classify(error))

    def release(self) -> None:
        """Free the memory that was reserved for the optimizers' state, so that they can use it."""
        self._reserved.clear()

    def close(self) -> None:
        """Leave the model uncompiled."""
        if self._compiled:
            self._compiled.close()

    def _search(self, trouble: Trouble) -> None:
        ranks, planned, batch_size = self._ranks, self.passes, self._config.length.batch_size
        while True:
            if trouble:
                self._fall_back(trouble)
            self.passes = self._attempts[0]
            trouble = Trouble(int(ranks.max(self._try())))
            if not trouble:
                break
        if planned.compile and not self.passes.compile and ranks.is_main:
            fault = self._compile_fault or "on another rank"
            say(f"torch.compile failed, so training goes on uncompiled ({fault})")
        found = self.passes.describe(batch_size, ranks)
        if found != planned.describe(batch_size, ranks) and ranks.is_main:
            say(f"the memory of the {ranks.device.name} allows {found}")

    def _fall_back(self, trouble: Trouble) -> None:
        """Give up compiling, or else the attempt that ran out of memory."""
        self._tries_training = True
        if trouble is Trouble.COMPILER:
            self._attempts = [each._replace(compile=False) for each in self._attempts]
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
        quiet = _quiet_compiler() if self.passes.compile else nullcontext()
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
        """Blame the compiler for any other error. If it is the model's, it will come again."""
        if is_out_of_memory(error):
            return Trouble.MEMORY
        if not self.passes.compile:
            raise error
        cause = getattr(error, "inner_exception", error)
        first_line = str(cause).strip().partition("\n")[0]
        self._compile_fault = f"{type(cause).__name__}: {first_line[:200]}"
        return Trouble.COMPILER

    def _prepare_model(self) -> None:
        model = self._objective.model
        if self.passes.activation_checkpointing and not self._is_checkpointing:
            self._is_checkpointing = True
            if isinstance(model, GPT):
                model.checkpoint_activations = True
            for layer in layers_of(model):
                layer.forward = partial(recompute, layer.forward, use_reentrant=False)
        if self.passes.compile and self._compiled is None:
            self._compiled = ExitStack()
            self._objective.compile_parts(self._ranks.device, self._compiled)

    def _make_passes(self) -> None:
        """Make one training pass and one of validation, with all other memory in use too."""
        device = self._ranks.device
        batch, margin = self._made_up_batch(), self._reserve() if device.is_cuda else None
        if self._tries_training:
            self._forward_backward(batch)
        held_out_loss(self._objective, [replace(batch, draws=None)], device)
        del margin

    def _forward_backward(self, batch: ModelBatch) -> None:
        device, objective = self._ranks.device, self._objective
        if self._ranks.grad_accum_steps(self._config.length.batch_size, len(batch)) > 1:
            for parameter in objective.parameters():  # as an earlier pass would have left them
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        with objective.attention_kernels():
            with device.autocast():
                loss, _ = objective(**batch.map(device.put))
            loss.backward()
        objective.zero_grad()

    def _reserve(self) -> Tensor:
        """Allocate as much as the optimizers' state will take, and return a margin on top.

        The last attempt reserves nothing that is only a guess, so that no guess refuses a model.
        """
        device, may_guess = self._ranks.device, len(self._attempts) > 1
        is_size_known = self._config.optimizer is not None  # of the user's own, it is a guess
        for optimizer in self._optimizers if may_guess or is_size_known else ():
            moments = 1 if isinstance(optimizer, Muon) else 2
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            new = [p for p in parameters if p.requires_grad and not optimizer.state.get(p)]
            self._reserved += [torch.empty_like(local_tensor(p)) for p in new * moments]
        size = int(_MARGIN * device.memory) if may_guess else 0
        return torch.empty(size, dtype=torch.uint8, device=device.torch_device)

    def _made_up_batch(self) -> ModelBatch:
        rows, optimizer = self._config.rows, self._config.optimizer
        x = torch.zeros(self.passes.micro_batch_size, rows.seq_len, dtype=torch.int64)
        positions = x + torch.arange(rows.seq_len) if rows.document_mask else None
        is_sophia = optimizer is not None and optimizer.optimizer == "sophia"
        draws = x.float() if is_sophia else None  # its extra pass takes more memory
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
