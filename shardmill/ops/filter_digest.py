"""Hashes a `filter=` function and all that it uses, so that a job can tell if it has changed.

The manual promises that the hash covers the user's own values, functions and modules that the
filter refers to. No library's hash keeps that promise. `datasets.fingerprint.Hasher`, dill and
joblib hash only the name of a function that the user imports from a file of their own. After an
edit to such a function, a job would resume, and its shards would mix the rows of two filters.

Manifests and default folder names hold these digests, so what goes into one must not change.
"""

import copyreg
import dis
import os
import sys
import sysconfig
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

import shardmill

_SHARDMILL = os.path.dirname(shardmill.__file__) + os.sep


class CodeDigest:
    """Hashes a value by its parts, recursively: code, defaults, closures, globals and attributes.

    It looks into the user's own modules, and knows what installed libraries define only by name.
    """

    def __init__(self) -> None:
        self.imported: set[tuple[str, str]] = set()  # (module, name) of all it met in user modules
        self._seen: dict[int, tuple[Any, bytes]] = {}  # keeps each value, so its id is not reused

    def of(self, value: Any) -> bytes:
        if type(value) in (str, int, float, bool, type(None)):
            return xxhash.xxh3_128_digest(ascii(value).encode())
        if type(value) is bytes:
            return xxhash.xxh3_128_digest(value, seed=1)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, b"a cycle")
            digests = [self.of(part) for part in self._parts(value)]
            if isinstance(value, set | frozenset):  # their order varies between processes
                digests.sort()
            kind = type(value).__qualname__.encode()
            self._seen[id(value)] = (value, xxhash.xxh3_128_digest(b"".join([kind, *digests])))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        """Return the values that decide how `value` behaves."""
        if type(value) in (list, tuple) or isinstance(value, set | frozenset):
            return list(value)
        if type(value) is dict:
            return [part for pair in value.items() for part in pair]
        if isinstance(value, CodeType):  # but not its file or its line numbers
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
        return _object_parts(value)

    def _function_parts(self, function: FunctionType) -> list[Any]:
        file = function.__code__.co_filename
        if file.startswith(_SHARDMILL) and hasattr(function, "__wrapped__"):
            # A public call, such as load_tokenizer. Any release may move it or change its wrapper.
            return [function.__qualname__]
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        bound = [function.__defaults__, function.__kwdefaults__, cells]
        if is_library(file):
            return [function.__module__, function.__qualname__, *bound]
        is_importable = function.__module__ in sys.modules and function.__module__ != "__main__"
        if is_importable and "<" not in function.__qualname__:
            self.imported.add((function.__module__, function.__qualname__.partition(".")[0]))

        global_names, all_names = _names_in(function.__code__)
        used = [*cells, *map(function.__globals__.get, global_names)]
        opened = set()
        for value in used:  # this list grows by what the user's modules hold, as in config.LIMIT
            if isinstance(value, ModuleType) and not _is_installed(value) and value not in opened:
                opened.add(value)
                members = vars(value)
                used += map(members.get, all_names)
                self.imported |= {(value.__name__, name) for name in members.keys() & all_names}
        return [function.__code__, *bound, used]


def is_library(file: str) -> bool:
    """Whether a source file is installed, and not one that the user edits."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return in_packages or file.startswith((sysconfig.get_path("stdlib"), "<frozen", _SHARDMILL))


def _is_installed(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return is_library(file) if file else not hasattr(module, "__path__")


def _names_in(outer: CodeType) -> tuple[list[str], list[str]]:
    """Return the globals that some code and its inner functions read, and all names they use."""
    codes = [outer]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    instructions = [each for code in codes for each in dis.get_instructions(code)]
    loaded = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return sorted(loaded), sorted({name for code in codes for name in code.co_names})


def _object_parts(value: Any) -> list[Any]:
    """Return what pickle would store of any other object."""
    try:
        if hasattr(type(value), "detach") and hasattr(type(value), "numpy"):
            return [value.detach().cpu().float().numpy()]  # a tensor's pickle holds an address
        if hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return []  # it cannot be pickled, as a lock or an open file cannot
    if isinstance(reduced, str):
        return [reduced]
    # Its constructor, arguments and state; then the items of a list, and those of a dict.
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
