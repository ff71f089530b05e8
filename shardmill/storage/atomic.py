"""Files and folders that appear complete or not at all."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

DRAFT_SUFFIX = ".draft"
_LARGE = 16 << 20


@contextmanager
def atomic_file(path: Path, drafts: Path | None = None) -> Iterator[BinaryIO]:
    """Write under a hidden name, in `drafts` or beside `path`, and rename once it is on disk."""
    draft = (drafts or path.parent) / f".{path.name}.{os.urandom(4).hex()}{DRAFT_SUFFIX}"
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
    """Give a folder to fill with files, which replaces `path` once they are all on disk.

    A writer that holds a lock names its `draft`, so that what a kill left there is cleared.
    With `last`, the files join those already in `path`. That one is removed first and comes last,
    so a folder that has it is complete. With `keep`, a folder that is there by then stays.
    """
    draft = draft or path.with_name(f".{path.name}.{os.urandom(4).hex()}{DRAFT_SUFFIX}")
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
                if not (keep and path.is_dir()):  # or another process was faster
                    raise
        sync_folder(path if last else path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_behind(file: BinaryIO) -> None:
    """Start a large file on its way to the disk, and drop from the cache what has arrived.

    The final sync is then short, and a long job does not push all else out of the page cache.
    """
    is_local = isinstance(file, io.BufferedWriter) and hasattr(os, "posix_fadvise")
    if is_local and file.tell() > _LARGE:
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
        pass  # some network file systems cannot, and need not
    finally:
        os.close(descriptor)
