"""Training on several processes (ranks) under torchrun: collectives, DDP and FSDP2."""

import atexit
import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from shardmill.cores import usable_cores
from shardmill.errors import ShardmillError
from shardmill.model.device import Device
from shardmill.model.gpt import Block
from shardmill.model.hf.transformers_class import layers_of
from shardmill.training.hub_links import sharing_hub_links

# Older releases of torch know it only by the second name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass(frozen=True)
class Ranks:
    """This process's place among all the ranks. Every rank must call a collective method."""

    device: Device
    rank: int = 0
    world_size: int = 1
    is_distributed: bool = False  # under torchrun, even with one rank

    @property
    def is_main(self) -> bool:
        """Only the first rank prints and writes."""
        return self.rank == 0

    def sum(self, values: Any) -> Tensor:
        """Return the sum of `values` over all ranks, in float64 on the CPU."""
        total = torch.as_tensor(values).to(torch.float64, copy=True)
        return self.all_reduce(self.device.put(total)).cpu() if self.is_distributed else total

    def max(self, value: float) -> float:
        """Return the largest `value` of any rank."""
        if not self.is_distributed:
            return value
        largest = self.device.put(torch.tensor(value, dtype=torch.float64))
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return max(value, largest.item())

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a tensor on the device, in place. Like the next two, it does not wait for a GPU."""
        if self.is_distributed:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`, joined along the first dimension."""
        joined = tensor.new_empty(self.world_size * len(tensor), *tensor.shape[1:])
        _all_gather(joined, tensor.contiguous())
        return joined

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Send `tensor[r]` to rank r. Entry r of the result is what rank r sent here."""
        received = tensor.new_empty(tensor.shape)
        dist.all_to_all_single(received, tensor.contiguous())
        return received

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, in order."""
        values = [value] * self.world_size
        if self.is_distributed:
            dist.all_gather_object(values, value)
        return values

    def raise_together(self, fault: str | None) -> None:
        """If any rank has a fault, all raise it, so that none is left waiting in a collective."""
        if self.sum(bool(fault)):
            raise ShardmillError(next(filter(None, self.gather(fault))))

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the body raises a ShardmillError on any rank, raise it on all of them."""
        fault = None
        try:
            yield
        except ShardmillError as error:
            fault = str(error)
        self.raise_together(fault)

    def collect(self, tensors: dict[str, Tensor], copy: bool) -> dict[str, Tensor]:
        """Return the whole tensors on the first rank's CPU, and nothing on the other ranks."""
        full = ((name, full_tensor(tensor.detach())) for name, tensor in tensors.items())
        return {name: tensor.to("cpu", copy=copy) for name, tensor in full if self.is_main}

    def share(self, rows: int) -> slice:
        """Return this rank's part of `rows`, as the loaders cut it."""
        return slice(self.rank * rows // self.world_size, (self.rank + 1) * rows // self.world_size)

    def even_micro_batch_size(self, rows: int, micro_batch_size: int) -> int:
        """Return the smallest micro-batch that gets through `rows` in no more passes."""
        return math.ceil(rows / (self.world_size * self.grad_accum_steps(rows, micro_batch_size)))

    def grad_accum_steps(self, rows: int, micro_batch_size: int) -> int:
        """Return how many forward passes each rank makes, to get through `rows` together."""
        return math.ceil(rows / (self.world_size * micro_batch_size))


@contextmanager
def join_ranks(device: Device) -> Iterator[Ranks]:
    """Use the caller's process group. Under torchrun without one, start one until exit."""
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 or dist.is_torchelastic_launched()
    if not dist.is_initialized():
        if not is_launched:
            yield Ranks(device)
            return
        gpu = device.torch_device if device.is_cuda else None
        dist.init_process_group("nccl" if device.is_cuda else "gloo", device_id=gpu)
        atexit.register(_leave)
    is_one_machine = dist.get_world_size() == int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    store = dist.distributed_c10d._get_default_store()  # a user's own MPI group has none
    try:
        with nullcontext() if is_one_machine or store is None else sharing_hub_links(store):
            yield Ranks(device, dist.get_rank(), dist.get_world_size(), is_distributed=True)
    except Exception:
        atexit.unregister(_leave)  # the others may be waiting in a collective; torchrun ends them
        raise


@contextmanager
def cpu_threads(threads: int | None) -> Iterator[None]:
    """Use this many threads, or else OMP_NUM_THREADS, or else this rank's share of the cores."""
    before, chosen = torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS")
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    share = max(usable_cores() // local_ranks, 1)
    if local_ranks > 1 and chosen == "1":  # torchrun sets that where the user has not
        torch.set_num_threads(threads or share)
    else:
        torch.set_num_threads(threads or (before if chosen else min(before, share)))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def sharding_blocks(ranks: Ranks) -> Iterator[Callable[[nn.Module], object]]:
    """Shard each transformer block with FSDP2 as it is built, so no rank holds the whole model.

    Yields the function that shards the rest of an objective, and a transformers model's blocks.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh(ranks.device.torch_device.type, (ranks.world_size,))
    policy = MixedPrecisionPolicy()
    if ranks.device.precision == "bf16":  # RoPE's angles are among the inputs, and stay in fp32
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)

    def shard(parent: nn.Module, name: str, child: nn.Module) -> None:
        if isinstance(child, Block):
            fully_shard(child, mesh=mesh, mp_policy=policy)

    def shard_rest(objective: nn.Module) -> None:
        for layer in reversed(layers_of(objective.model)):  # an inner one before its parent
            fully_shard(layer, mesh=mesh, mp_policy=policy)
        # The embedding and the head travel in fp32, in which the loss centres the head.
        fully_shard(objective, mesh=mesh, reshard_after_forward=True)

    with register_module_module_registration_hook(shard):
        yield shard_rest


def gradient_sync(module: nn.Module, enabled: bool) -> AbstractContextManager:
    """Let DDP wait for a step's last micro-batch. FSDP would have to hold whole gradients."""
    waits = isinstance(module, DistributedDataParallel) and not enabled
    return module.no_sync() if waits else nullcontext()  # type: ignore[operator]


@contextmanager
def working_alone(module: Any) -> Iterator[None]:
    """Let the passes of a trial reach no other rank, and leave no trace in DDP or FSDP.

    Under DDP, call the module inside it. Under FSDP, passes take their usual memory, but with
    zeros for weights. They may end in an error at any point.
    """
    if isinstance(module, DistributedDataParallel):
        yield
        if module.find_unused_parameters:  # it has noted which parameters got a gradient
            module.reducer._get_local_used_map().zero_()
        return
    if not hasattr(module, "set_custom_all_gather"):
        yield
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

    class Zeros(collectives.DefaultAllocMixin):
        def __call__(self, output_tensor: Tensor, *_: Any, **__: Any) -> None:
            output_tensor.zero_()

    def communicate_by(all_gather: Any, reduce_scatter: Any) -> None:
        for part in module.modules():
            if hasattr(part, "set_custom_all_gather"):
                part.set_custom_all_gather(all_gather)
                part.set_custom_reduce_scatter(reduce_scatter)

    state = module._get_fsdp_state()
    state._lazy_init()  # as the first pass would, which the trial may not reach
    communicate_by(Zeros(), Zeros())
    yield
    module.zero_grad()  # of the blocks that are still gathered
    if hasattr(module, "reset_iter_state"):
        module.reset_iter_state()
    else:  # torch 2.11 has only the call that ends a backward pass
        state._root_post_backward_final_callback()
    communicate_by(collectives.DefaultAllGather(), collectives.DefaultReduceScatter())


def full_tensor(tensor: Tensor) -> Tensor:
    """Return all of a tensor that FSDP may have sliced. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local_tensor(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_like(parameter: Any, values: Any) -> Any:
    """Slice `values`, which every rank has in full, as `parameter` is sliced."""
    if not isinstance(parameter, DTensor) or values.shape != parameter.shape:
        return values
    values, mesh = values.to(parameter.device).contiguous(), parameter.device_mesh
    return distribute_tensor(values, mesh, parameter.placements, src_data_rank=None)
