"""Chooses how a run uses its machine: compiling, sharding, and the micro-batches to try."""

from shardmill.training.config.options import Settings
from shardmill.training.config.sections import MachineConfig
from shardmill.training.config.setting import FROM_PYTHON
from shardmill.training.costs import Costs
from shardmill.training.distributed import Ranks
from shardmill.training.memory import Memory, Passes
from shardmill.training.plan.start import StartingModel

_CPU_TOKENS = 4096  # in one pass. More would no longer fit in the CPU's cache
CPU_USABLE = 0.8  # of the RAM. A process that runs out of RAM is killed, so it cannot just try
_CPU_RUNTIME_BYTES = 400_000_000  # torch itself
_GPU_DOUBT = 1.25  # a GPU also tries what the estimate puts this far beyond its free memory


def choose_machine(
    known: Settings,
    start: StartingModel,
    costs: Costs,
    ranks: Ranks,
    *,
    optimizer: str,
    batch_size: int,
    seq_len: int,
) -> tuple[MachineConfig, Memory]:
    """The micro-batch comes from an estimate of memory. `Trials` corrects it later."""
    device, state = ranks.device, costs.state_bytes(optimizer)
    free = round(1 / ranks.max(1 / device.free_memory))  # the least of any rank: all choose alike
    # FSDP needs to know the model's parts, which it does not for the user's own.
    needs_fsdp = state > free / 2 and ranks.world_size > 1 and known.model != FROM_PYTHON
    parallel = known.parallel or ("fsdp" if needs_fsdp else "ddp")
    slices = ranks.world_size if parallel == "fsdp" else 1
    fixed = state // slices + (0 if device.is_cuda else _CPU_RUNTIME_BYTES)
    if ranks.is_distributed and parallel == "ddp":
        fixed += costs.gradient_bytes  # DDP's buckets

    def peak(passes: Passes) -> int:
        tokens = passes.micro_batch_size * seq_len
        return fixed + costs.pass_bytes(tokens, passes.activation_checkpointing, passes.compile)

    attempts = _all_attempts(known, start, ranks, batch_size, seq_len)
    usable = free if device.is_cuda else CPU_USABLE * free
    guess = next((each for each in attempts if peak(each) <= usable), attempts[-1])
    if device.is_cuda:  # one row is always tried, so that no estimate turns checkpointing on
        smallest = attempts[-1].micro_batch_size
        attempts = [
            each
            for each in attempts
            if peak(each) <= _GPU_DOUBT * free or each.micro_batch_size == smallest
        ]
    else:
        attempts = attempts[attempts.index(guess) :]

    least = costs.state_bytes(None) if optimizer == FROM_PYTHON else state
    memory = Memory(
        least=least // slices,
        peak=peak(guess),
        free=free,
        has_room_for_a_copy=device.is_cuda or peak(guess) + state < usable,
        guess=guess,
        attempts=tuple(attempts),
    )
    # A given micro-batch may have been lowered, to make all the passes of a step equal.
    rest = known.without(["micro_batch_size"])
    return rest.section(MachineConfig, parallel=parallel, **guess._asdict()), memory


def _all_attempts(
    known: Settings, start: StartingModel, ranks: Ranks, batch_size: int, seq_len: int
) -> list[Passes]:
    """Halve the micro-batch down to one row, and then do the same with activation checkpointing.

    A setting that the user gave stays as it is.
    """
    most = batch_size if ranks.device.is_cuda else max(_CPU_TOKENS // seq_len, 1)
    sizes = [ranks.even_micro_batch_size(batch_size, known.micro_batch_size or most)]
    while not known.micro_batch_size and sizes[-1] > 1:
        sizes.append(ranks.even_micro_batch_size(batch_size, (sizes[-1] + 1) // 2))
    modes = [bool(known.activation_checkpointing)]
    if known.activation_checkpointing is None and start.can_recompute and sizes[-1] == 1:
        modes.append(True)
    compiles = known.compile
    if compiles is None:
        compiles = start.module is None and ranks.device.can_compile
    return [Passes(size, mode, compiles) for mode in modes for size in sizes]
