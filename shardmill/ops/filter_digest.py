"""A hash of a function and of all that it uses, by which a resumed job knows its filter.

A pickle's hash would not do. It varies with line numbers and the order of sets, and it holds only
the name of a function that the user imports from a file of their own.
"""

import copyreg
import dis
import os
import sys
import sysconfig
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

_SHARDMILL = os.path.dirname(os.path.dirname(__file__)) + os.sep


class CodeDigest:
    """Follows code, defaults, closures, globals and the user's modules."""

    def __init__(self) -> None:
        self.imported: set[tuple[str, str]] = set()  # the names met in the user's modules
        self._seen: dict[int, tuple[Any, bytes]] = {}  # holds each value, lest its id be reused

    def of(self, value: Any) -> bytes:
        if type(value) in (str, int, float, bool, type(None)):
            return xxhash.xxh3_128_digest(ascii(value).encode())
        if type(value) is bytes:
            return xxhash.xxh3_128_digest(value, seed=1)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, b"a cycle")
            digests = [self.of(part) for part in self._parts(value)]
            if isinstance(value, set | frozenset):
                digests.sort()
            kind = type(value).__qualname__.encode()
            self._seen[id(value)] = (value, xxhash.xxh3_128_digest(b"".join([kind, *digests])))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        """What decides how `value` behaves. Installed libraries count by name only."""
        if type(value) in (list, tuple) or isinstance(value, set | frozenset):
            return list(value)
        if type(value) is dict:
            return [part for pair in value.items() for part in pair]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable]
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, type):
            if _is_installed(sys.modules.get(value.__module__)):
                return [value.__module__, value.__qualname__]
            members = [(k, v) for k, v in vars(value).items() if k[:2] != "__" or callable(v)]
            return [value.__bases__, members]
        if isinstance(value, property):
            return [value.fget]
        try:
            if hasattr(type(value), "detach") and hasattr(type(value), "numpy"):
                return [value.detach().cpu().float().numpy()]  # a tensor's pickle holds an address
            if hasattr(value, "__wrapped__"):
                return [value.__wrapped__]
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            return []  # such as a lock or an open file
        if isinstance(reduced, str):
            return [reduced]
        return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]

    def _function_parts(self, function: FunctionType) -> list[Any]:
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        given = [function.__defaults__, function.__kwdefaults__, cells]
        if is_library(function.__code__.co_filename):
            return [function.__module__, function.__qualname__, *given]
        is_importable = function.__module__ in sys.modules and function.__module__ != "__main__"
        if is_importable and "<" not in function.__qualname__:
            self.imported.add((function.__module__, function.__qualname__.partition(".")[0]))
        codes = [function.__code__]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        steps = [step for code in codes for step in dis.get_instructions(code)]
        names = sorted(
            {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        )
        used = [*cells, *map(function.__globals__.get, names)]
        attributes, opened = sorted({name for code in codes for name in code.co_names}), set()
        for value in used:  # which grows by what the user's modules give, as in config.LIMIT
            if isinstance(value, ModuleType) and not _is_installed(value) and value not in opened:
                opened.add(value)
                used += map(vars(value).get, attributes)
                self.imported |= {
                    (value.__name__, name) for name in vars(value).keys() & attributes
                }
        return [function.__code__, *given, used]


def _is_installed(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return is_library(file) if file else not hasattr(module, "__path__")


def is_library(file: str) -> bool:
    """Whether a source file is installed, and not one that the user edits."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return in_packages or file.startswith((sysconfig.get_path("stdlib"), "<frozen", _SHARDMILL))
