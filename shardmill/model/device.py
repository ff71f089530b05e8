"""The device that a model runs on, and everything that differs between a CPU and a GPU."""

import os
import re
import timeit
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardmill.errors import ShardmillError, named

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Dense 16-bit TFLOP/s from the makers' data sheets. The first name that matches is used.
_PEAK_TFLOPS = {
    "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 NVL": 835, "H100 PCIe": 756, "H100": 989,
    "A100": 312, "L40S": 362, "RTX 4090": 165, "V100": 125, "Tesla T4": 65,
}  # fmt: skip


@dataclass(frozen=True)
class Device:
    """Where a model runs, and the precision of its matmuls. Weights always stay in fp32."""

    torch_device: torch.device
    precision: str

    @property
    def is_cuda(self) -> bool:
        return self.torch_device.type == "cuda"

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch_device) if self.is_cuda else "CPU"

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def memory(self) -> int:
        """The device's total memory, in bytes."""
        if self.is_cuda:
            return torch.cuda.get_device_properties(self.torch_device).total_memory
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    @property
    def free_memory(self) -> int:
        """The bytes that this process can use. On a GPU, that is what other programs leave."""
        if not self.is_cuda:
            return self.memory
        unused, _ = torch.cuda.mem_get_info(self.torch_device)
        return unused + torch.cuda.memory_reserved(self.torch_device)

    def peak_tflops(self) -> float:
        """Return a known GPU's peak speed from its data sheet, or else time a large matmul."""
        known = [peak for gpu, peak in _PEAK_TFLOPS.items() if re.search(rf"{gpu}\b", self.name)]
        if known and self.precision != "fp32":
            return known[0]
        size = 4096 if self.is_cuda else 512
        matrix = torch.ones(size, size, dtype=self.dtype, device=self.torch_device)
        result = torch.empty_like(matrix)

        def square() -> None:
            torch.mm(matrix, matrix, out=result)
            self.synchronize()

        return 2 * size**3 / min(timeit.repeat(square, number=1, repeat=5)) / 1e12

    @property
    def can_compile(self) -> bool:
        """Whether to use torch.compile by default. Triton needs a Volta GPU or a later one."""
        return self.is_cuda and torch.cuda.get_device_capability(self.torch_device) >= (7, 0)

    @property
    def has_flex_attention(self) -> bool:
        """Whether to use FlexAttention. Before Ampere, heads of 128 exceed the shared memory."""
        return _has_bf16(self.torch_device)

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.torch_device.type, self.dtype, enabled=self.precision != "fp32")

    @contextmanager
    def fast_matmuls(self) -> Iterator[None]:
        """On AMD's CPUs, run fp32 matmuls in oneDNN, which is twice as fast there as MKL.

        torch uses oneDNN only if it is allowed to round to bf16. On these CPUs oneDNN does not in
        fact round. A trial matmul checks that, and the setting is undone if it does.
        """
        matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        before = matmul.fp32_precision
        if not self.is_cuda and _is_amd_with_avx512():
            matmul.fp32_precision = "bf16"
            needs_fp32 = torch.full((256, 256), 1 + 2**-20)  # bf16 would round this to 1
            if not (needs_fp32 @ torch.eye(256)).equal(needs_fp32):
                matmul.fp32_precision = before
        try:
            yield
        finally:
            matmul.fp32_precision = before

    def warm_up_allocator(self) -> None:
        """Make a CPU reuse the gradients' memory from step to step. Call it before the first step.

        glibc maps fresh pages for each large allocation, until it has freed one at least as large
        (up to 32 MB). After that it uses its heap, where the optimizer's state lies above the
        gradients and so keeps their memory from being returned to the system.
        """
        if not self.is_cuda:
            torch.empty(30 << 20, dtype=torch.uint8)

    def loss_scaler(self) -> torch.amp.GradScaler:
        """Return a scaler that keeps fp16 gradients in range. At other precisions it is idle."""
        return torch.amp.GradScaler(self.torch_device.type, enabled=self.precision == "fp16")

    def put(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the device. Pinned memory lets that happen without waiting for a GPU."""
        if self.is_cuda and tensor.is_cpu:
            tensor = tensor.pin_memory()  # this copies nothing if the loader has pinned it
        return tensor.to(self.torch_device, non_blocking=True)

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.torch_device)


def _is_amd_with_avx512() -> bool:
    info = Path("/proc/cpuinfo")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and info.exists() and "AuthenticAMD" in info.read_text()


def pick_device(kind: str = "auto", precision: str = "auto") -> Device:
    """Choose this process's device. On a GPU, the `precision` auto means 16 bits."""
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return Device(torch.device("cpu"), "fp32" if precision == "auto" else precision)
    if not torch.cuda.is_available():
        raise ShardmillError(f"torch {torch.__version__} sees no GPU: use {named('device', 'cpu')}")
    index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= gpus:
        raise ShardmillError(f"local rank {index} has no GPU: use --nproc-per-node {gpus}")
    torch.cuda.set_device(index)
    if precision == "auto":
        precision = "bf16" if torch.cuda.get_device_capability(index) >= (8, 0) else "fp16"
    return Device(torch.device("cuda", index), precision)


def is_out_of_memory(error: Exception) -> bool:
    """Whether an error means a lack of memory. Outside torch's allocator, only its text tells."""
    words = r"CUDA.{0,8} out of memory|_STATUS_ALLOC_FAILED|DefaultCPUAllocator"
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search(words, str(error)))


def accumulate_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Do `total += left @ right`. On a GPU, a 16-bit product is added to fp32 without rounding."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.is_cuda and (left.dtype == torch.float16 or _has_bf16(left.device)):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def without_cudnn_attention() -> AbstractContextManager:
    """Return a context in which attention uses any kernel but cuDNN's.

    cuDNN plans again for each new shape, and with a dense mask its backward pass can give NaN.
    """
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others)


def _has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def tokens_per_chunk(device: torch.device, vocab_size: int, width: int) -> int:
    """Return how many tokens' logits the fused loss holds at once: enough for a fast matmul."""
    if device.type == "cuda":
        return 8192 if vocab_size <= 2**16 else 2048
    return max(256, width)


def tokens_per_softmax(device: torch.device, vocab_size: int) -> int:
    """Return how many tokens of a chunk to score at once. On a CPU they should fit its cache."""
    return 8192 if device.type == "cuda" else torch.get_num_threads() * max(1, 2**18 // vocab_size)


def orthogonalization_dtype(device: torch.device) -> torch.dtype:
    """Return Muon's working type. 16 bits suffice, but are slow on CPUs and before Volta."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (7, 0):
        return torch.float32
    return torch.bfloat16 if _has_bf16(device) else torch.float16


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Return the type in which a matmul with `tensor` would run, given the current autocast."""
    kind = tensor.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype
