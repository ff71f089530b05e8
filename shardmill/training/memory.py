"""How a step is cut into passes that fit in memory, and what to say if they do not."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch

from shardmill.console import byte_size, plural
from shardmill.errors import ShardmillError, named
from shardmill.model.device import Device, is_out_of_memory
from shardmill.model.objective import ModelBatch
from shardmill.training.distributed import Ranks


class Passes(NamedTuple):
    """One way to run a step's forward and backward passes. The fields are named as the settings."""

    micro_batch_size: int
    activation_checkpointing: bool
    compile: bool

    def split(self, own: ModelBatch, total_rows: int, ranks: Ranks) -> list[ModelBatch]:
        """Cut this rank's share of `total_rows` into micro-batches, all of one size if compiled."""
        count = ranks.grad_accum_steps(total_rows, self.micro_batch_size)
        return own.split(count, self.micro_batch_size if self.compile else None)

    def eagerly(self) -> AbstractContextManager:
        """Bypass the compiler, which would compile again for each new length, and then fail."""
        return torch.compiler.set_stance("force_eager" if self.compile else "default")

    def describe(self, batch_size: int, ranks: Ranks) -> str:
        count = ranks.grad_accum_steps(batch_size, self.micro_batch_size)
        text = f"{plural(count, 'accumulation step')} of {plural(self.micro_batch_size, 'row')}"
        return f"{text} with activation checkpointing" if self.activation_checkpointing else text


class Memory(NamedTuple):
    """What is known of each rank's memory before a pass has been tried. Sizes are in bytes."""

    least: int  # the weights, their gradients and the state of our optimizers, counted exactly
    peak: int  # an estimate, for `guess`
    free: int
    has_room_for_a_copy: bool  # of a checkpoint, in RAM. From a GPU it must be copied there anyway
    guess: Passes  # the fastest that fit, by the estimate
    attempts: tuple[Passes, ...]  # those that are worth a trial, the fastest first


@contextmanager
def within_memory(
    memory: Memory, device: Device, can_shard: bool, passes: Callable[[], Passes]
) -> Iterator[None]:
    """Refuse a model whose state alone cannot fit, and say what to change if memory runs out."""
    advice = f"choose a smaller {named('model')}"
    if can_shard:
        advice += f", or spread it over more GPUs with torchrun and {named('parallel', 'fsdp')}"
    if memory.least > device.memory:
        raise ShardmillError(
            f"this model needs over {byte_size(memory.least)}, and the {device.name} has "
            f"{byte_size(device.memory)}: {advice}"
        )
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        if (rows := passes().micro_batch_size) > 1:
            advice = f"lower {named('micro_batch_size')} from {rows}"
        else:
            advice = f"one row a pass is too much, so lower {named('seq_len')}, {advice}"
        raise ShardmillError(
            f"the {device.name} ran out of memory, of which {byte_size(memory.free)} "
            f"was free at the start: {advice}"
        ) from None
