"""How a run fits its machine: compilation, sharding and the micro-batches that are worth a try."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from shardmill.console import byte_size, plural
from shardmill.errors import ShardmillError, named
from shardmill.model.device import Device, is_out_of_memory
from shardmill.model.objective import ModelBatch
from shardmill.training.config.options import FROM_PYTHON, Settings
from shardmill.training.costs import Costs
from shardmill.training.distributed import Ranks

_CPU_TOKENS = 4096  # in one pass. More would only leave the cache
_CPU_USABLE = 0.8  # of the RAM. A process that runs out of it is killed, so it cannot try
_CPU_RUNTIME_BYTES = 400_000_000  # torch itself
_GPU_DOUBT = 1.25  # a GPU also tries what the estimate puts this far beyond its free memory


class Attempt(NamedTuple):
    """A way to get through a step. The fields are the settings of the same names."""

    micro_batch_size: int
    activation_checkpointing: bool


class Memory(NamedTuple):
    """What is known of each rank's memory before a pass has been tried. Sizes are in bytes."""

    least: int  # the weights, their gradients and the state of our optimizers, counted exactly
    peak: int  # an estimate
    free: int
    has_room_for_a_copy: bool  # of a checkpoint, in RAM. From a GPU it must go there
    attempts: list[Attempt]  # the fastest first


def choose_machine(settings: Settings, costs: Costs, ranks: Ranks, is_ours: bool) -> Memory:
    """Fill in the machine's settings. The micro-batch is a guess, which `Trials` corrects."""
    device, state = ranks.device, costs.state_bytes(settings.optimizer)
    free = round(1 / ranks.max(1 / device.free_memory))  # the least of any rank: all choose alike
    if settings.model == FROM_PYTHON:  # FSDP and checkpointing need to know the model's parts
        settings.set_defaults(parallel="ddp")
        if not costs.is_gpt:
            settings.set_defaults(activation_checkpointing=False)
    settings.set_defaults(
        compile=is_ours and device.can_compile,
        parallel="fsdp" if state > free / 2 and ranks.world_size > 1 else "ddp",
    )
    slices = ranks.world_size if settings.parallel == "fsdp" else 1
    fixed = state // slices + (0 if device.is_cuda else _CPU_RUNTIME_BYTES)
    if ranks.is_distributed and settings.parallel == "ddp":
        fixed += costs.gradient_bytes  # its buckets

    def peak(attempt: Attempt) -> int:
        tokens = attempt.micro_batch_size * settings.seq_len
        return fixed + costs.pass_bytes(tokens, attempt.activation_checkpointing, settings.compile)

    attempts = _attempts(settings, ranks)
    usable = free if device.is_cuda else _CPU_USABLE * free
    guess = next((each for each in attempts if peak(each) <= usable), attempts[-1])
    if device.is_cuda:  # one row is always tried, so that no estimate turns checkpointing on
        smallest = attempts[-1].micro_batch_size
        hopeless = [each for each in attempts if peak(each) > _GPU_DOUBT * free]
        attempts = [a for a in attempts if a not in hopeless or a.micro_batch_size == smallest]
    else:
        attempts = attempts[attempts.index(guess) :]
    vars(settings).update(guess._asdict())
    least = costs.state_bytes(None) if settings.optimizer == FROM_PYTHON else state
    has_room = device.is_cuda or peak(guess) + state < usable
    return Memory(least // slices, peak(guess), free, has_room, attempts)


def _attempts(settings: Settings, ranks: Ranks) -> list[Attempt]:
    """Halve the micro-batch down to one row, and then do the same with checkpointing.

    A setting that the user gave stays as it is.
    """
    rows, given = settings.batch_size, settings.micro_batch_size
    most = rows if ranks.device.is_cuda else max(_CPU_TOKENS // settings.seq_len, 1)
    sizes = [ranks.even_micro_batch_size(rows, given or most)]
    while not given and sizes[-1] > 1:
        sizes.append(ranks.even_micro_batch_size(rows, (sizes[-1] + 1) // 2))
    modes = [bool(settings.activation_checkpointing)]
    if settings.activation_checkpointing is None and sizes[-1] == 1:
        modes.append(True)
    return [Attempt(size, mode) for mode in modes for size in sizes]


def describe_machine(settings: Settings, ranks: Ranks, memory: Memory) -> list[object]:
    """Return the facts of the plan's line on the device. One that does not apply is false."""
    device = ranks.device
    return [
        device.name,
        device.precision,
        not device.is_cuda and plural(torch.get_num_threads(), "thread"),
        ranks.world_size > 1 and f"{ranks.world_size} ranks with {settings.parallel}",
        settings.compile and "compiled",
        describe_passes(settings, ranks),
        f"about {byte_size(memory.peak)} of {byte_size(memory.free)} memory",
    ]


def describe_passes(settings: Settings, ranks: Ranks) -> str:
    steps = ranks.grad_accum_steps(settings.batch_size, settings.micro_batch_size)
    passes = f"{plural(steps, 'accumulation step')} of {plural(settings.micro_batch_size, 'row')}"
    if settings.activation_checkpointing:
        return f"{passes} with activation checkpointing"
    return passes


def move_module(module: nn.Module, device: Device) -> None:
    """Put it on the device in fp32, since 16 bits would round small updates away."""
    try:
        module.to(device.torch_device).float()
    except torch.OutOfMemoryError:
        raise ShardmillError(
            f"the weights of this {type(module).__name__} do not fit on the {device.name} in fp32: "
            "choose a smaller model"
        ) from None


def micro_batches(
    own: ModelBatch, total: int, settings: Settings, ranks: Ranks
) -> list[ModelBatch]:
    """Split this rank's share of `total` rows. Compiled, all parts have the same size."""
    size = settings.micro_batch_size
    return own.split(ranks.grad_accum_steps(total, size), size if settings.compile else None)


@contextmanager
def within_memory(settings: Settings, device: Device, memory: Memory) -> Iterator[None]:
    """Refuse a model whose state alone cannot fit, and say what to change if memory runs out."""
    advice = f"choose a smaller {named('model')}"
    if settings.model != FROM_PYTHON:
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
        if settings.micro_batch_size > 1:
            advice = f"lower {named('micro_batch_size')} from {settings.micro_batch_size}"
        else:
            advice = f"one row a pass is too much, so lower {named('seq_len')}, {advice}"
        raise ShardmillError(
            f"the {device.name} ran out of memory, of which {byte_size(memory.free)} "
            f"was free at the start: {advice}"
        ) from None
