"""Helpers for the loops that numba compiles. Importing this takes a third of a second."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shardmill.storage.caches.home import writable_cache


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile on first use, keep the result on disk, and run without the GIL."""
    try:
        return numba.njit(function, nogil=True, cache=True, **options)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(writable_cache("numba"))
    try:
        return numba.njit(function, nogil=True, cache=True, **options)
    finally:
        numba.config.CACHE_DIR = usual


def light_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `kernel` that makes no array. It counts no references, so its calls to others are cheap."""
    return kernel(function, _nrt=False)


@intrinsic
def copy_16(_: Any, target: Any, source: Any) -> Any:
    """In a kernel, copy 16 bytes from one address to another, as one load and one store."""

    def build(context: Any, builder: Any, signature: Any, addresses: Any) -> None:
        pointer = context.get_value_type(types.voidptr)
        pointers = [builder.inttoptr(address, pointer) for address in addresses]
        cgutils.raw_memcpy(builder, *pointers, context.get_constant(types.intp, 16), 1)

    return types.void(types.int64, types.int64), build


@intrinsic
def load_8(_: Any, address: Any) -> Any:
    """In a kernel, read the eight bytes at any address as one number."""

    def build(context: Any, builder: Any, signature: Any, addresses: Any) -> Any:
        pointer = context.get_value_type(types.CPointer(types.uint64))
        return builder.load(builder.inttoptr(addresses[0], pointer), align=1)

    return types.uint64(types.uint64), build


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """In a kernel, start bringing an address into the processor's cache, and do not wait for it."""

    def build(context: Any, builder: Any, signature: Any, addresses: Any) -> None:
        pointer = builder.inttoptr(addresses[0], context.get_value_type(types.voidptr))
        # The flags say: to read, into every level, as data.
        arguments = [pointer, *(context.get_constant(types.int32, flag) for flag in (0, 3, 1))]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, arguments)

    return types.void(types.uint64), build
