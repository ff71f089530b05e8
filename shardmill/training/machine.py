"""How a run fits its machine: compilation, sharding and the micro-batch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from shardmill.console import byte_size, plural
from shardmill.errors import ShardmillError
from shardmill.model.device import Device
from shardmill.model.objective import ModelBatch
from shardmill.training.config import FROM_PYTHON, Settings
from shardmill.training.costs import Costs
from shardmill.training.distributed import Ranks

_USABLE_MEMORY = 0.8
_RUNTIME_BYTES = 400_000_000  # torch itself, or its context on a GPU


class Memory(NamedTuple):
    """An estimate, in bytes on each rank."""

    fixed: int  # whatever the batch
    peak: int
    has_room_for_a_copy: bool  # of a checkpoint, in RAM. From a GPU it must go there


def choose_machine(settings: Settings, costs: Costs, ranks: Ranks, is_ours: bool) -> Memory:
    device, state = ranks.device, costs.state_bytes(settings.optimizer)
    if settings.model == FROM_PYTHON:  # these need to know the model's parts
        settings.set_defaults(parallel="ddp", activation_checkpointing=False)
    crowded = state > device.memory / 2
    settings.set_defaults(
        compile=is_ours and device.can_compile,
        parallel="fsdp" if crowded and ranks.world_size > 1 else "ddp",
    )
    slices = ranks.world_size if settings.parallel == "fsdp" else 1
    fixed = _RUNTIME_BYTES + state // slices + costs.head_bytes
    room = _USABLE_MEMORY * device.memory - fixed
    row_fits = settings.seq_len * costs.bytes_per_token[False] < room
    settings.set_defaults(activation_checkpointing=not row_fits)
    per_token = costs.bytes_per_token[settings.activation_checkpointing]
    tokens = min(room / per_token, 65_536 if device.is_cuda else 4096)
    rows = ranks.even_micro_batch_size(settings.batch_size, max(1, int(tokens / settings.seq_len)))
    settings.set_defaults(micro_batch_size=rows)
    rows = min(settings.micro_batch_size, math.ceil(settings.batch_size / ranks.world_size))
    peak = fixed + rows * settings.seq_len * per_token
    return Memory(fixed, peak, device.is_cuda or peak + state < _USABLE_MEMORY * device.memory)


def describe_machine(settings: Settings, ranks: Ranks, memory: Memory) -> list[object]:
    """Return the facts of the plan's line on the device. One that does not apply is false."""
    device = ranks.device
    passes = ranks.grad_accum_steps(settings.batch_size, settings.micro_batch_size)
    return [
        device.name,
        device.precision,
        not device.is_cuda and plural(torch.get_num_threads(), "thread"),
        ranks.world_size > 1 and f"{ranks.world_size} ranks with {settings.parallel}",
        settings.compile and "compiled",
        plural(passes, "accumulation step"),
        f"about {byte_size(memory.peak)} of {byte_size(device.memory)} memory",
    ]


def micro_batches(
    own: ModelBatch, total: int, settings: Settings, ranks: Ranks
) -> list[ModelBatch]:
    """Split this rank's share of `total` rows. Compiled, all parts have the same size."""
    size = None
    if settings.compile:
        size = ranks.even_micro_batch_size(settings.batch_size, settings.micro_batch_size)
    return own.split(ranks.grad_accum_steps(total, size or settings.micro_batch_size), size)


@contextmanager
def within_memory(settings: Settings, device: Device, memory: Memory) -> Iterator[None]:
    """Refuse a model that cannot fit, and say what to change if memory runs out."""
    if memory.fixed > device.memory:
        raise ShardmillError(
            f"this model needs over {byte_size(memory.fixed)}, and the {device.name} has "
            f"{byte_size(device.memory)}: choose a smaller --model, or spread it over more "
            "GPUs with torchrun and --parallel fsdp"
        )
    try:
        yield
    except torch.OutOfMemoryError:
        raise ShardmillError(
            f"the {device.name} ran out of memory: lower --micro-batch-size from "
            f"{settings.micro_batch_size}, or turn on --activation-checkpointing"
        ) from None
