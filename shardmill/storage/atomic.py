"""Writes files and folders so that they appear complete or not at all, even after a crash."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

DRAFT_SUFFIX = ".draft"
_WRITE_BEHIND_BYTES = 16 << 20


@contextmanager
def atomic_file(path: Path, drafts: Path | None = None) -> Iterator[BinaryIO]:
    """Write a draft in `drafts` or beside `path`, and rename it to `path` once it is on disk."""
    draft = (drafts or path.parent) / _draft_name(path)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            write_behind(file)
        os.replace(draft, path)
    except BaseException as error:
        draft.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    sync_folder(path.parent)


@contextmanager
def atomic_folder(
    path: Path, draft: Path | None = None, last: str | None = None, keep: bool = False
) -> Iterator[Path]:
    """Yield an empty folder to fill with files, which replaces `path` once they are all on disk.

    A writer that holds a lock should give a fixed `draft` folder, so that what a killed writer left
    there is cleared. With `keep`, a `path` that exists by the end stays, and the draft is dropped.

    With `last`, the files are added to those in `path`. The file of that name is removed first and
    moved in last, so a folder that has it is complete.
    """
    draft = draft or path.with_name(_draft_name(path))
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        files = sorted(draft.iterdir(), key=lambda file: file.name == last)
        for file in files:
            file.chmod(draft.stat().st_mode & 0o666)  # safetensors makes its files private
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        if last:
            (path / last).unlink(missing_ok=True)
            for file in files:
                file.replace(path / file.name)
        else:
            sync_folder(draft)
            if not keep:
                shutil.rmtree(path, ignore_errors=True)
            try:
                draft.rename(path)
            except OSError:
                if not (keep and path.is_dir()):  # otherwise another process wrote it first
                    raise
        sync_folder(path if last else path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_behind(file: BinaryIO) -> None:
    """Start flushing a large file to the disk, and drop its flushed pages from the page cache.

    The final fsync is then short, and a long job does not push other files out of the cache.
    """
    is_local = isinstance(file, io.BufferedWriter) and hasattr(os, "posix_fadvise")
    if is_local and file.tell() > _WRITE_BEHIND_BYTES:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_atomically(path: Path, data: bytes) -> None:
    with atomic_file(path) as file:
        file.write(data)


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # some network file systems cannot sync a folder, and do not need to
    finally:
        os.close(descriptor)


def _draft_name(path: Path) -> str:
    return f".{path.name}.{os.urandom(4).hex()}{DRAFT_SUFFIX}"
