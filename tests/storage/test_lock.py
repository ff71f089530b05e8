"""One writer to a folder, with file locks and without."""

import errno
import fcntl
import os
import shutil
from contextlib import ExitStack

import pytest

from shardmill.errors import ShardmillError
from shardmill.storage.folder import folder_at
from shardmill.storage.lock import LockLost, locked


def test_the_lock_and_a_plain_flock_exclude_each_other(tmp_path):
    """Other programs see it as a plain flock, and it sees theirs."""
    folder = folder_at(tmp_path / "run")
    with (
        locked(folder, "run", name=".lock"),
        open(folder.path(".lock")) as file,
        pytest.raises(BlockingIOError),
    ):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with open(folder.path(".lock")) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(ShardmillError, match=r"^taken$"):
            locked(folder, "run", name=".lock", in_use="taken").__enter__()


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_file_locks_a_lease_is_taken_and_given_back(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (tmp_path / "lease-notes.txt").touch()
    folder = folder_at(tmp_path)
    for _ in range(2):
        with locked(folder, "out") as check:
            check()
            assert (tmp_path / "lease-1").exists()
            with pytest.raises(ShardmillError, match=r"another job is writing out\. If it was"):
                locked(folder, "out").__enter__()


@pytest.mark.parametrize("has_file_locks", [True, False])
def test_a_holder_whose_folder_was_deleted_has_lost_it(tmp_path, monkeypatch, has_file_locks):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    if not has_file_locks:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    folder = folder_at(tmp_path / "out")
    with ExitStack() as first:
        check_first = first.enter_context(locked(folder, "out"))
        check_first()
        shutil.rmtree(tmp_path / "out")
        with locked(folder, "out") as check_second:
            with pytest.raises(LockLost, match="out was deleted, or taken over"):
                check_first()
            first.close()
            check_second()
