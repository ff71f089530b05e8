"""One writer to a folder, with file locks and without."""

import errno
import fcntl
import os

import pytest

from shardmill.errors import ShardmillError
from shardmill.io.folder import folder_at
from shardmill.io.lock import locked


def test_the_lock_and_a_plain_flock_exclude_each_other(tmp_path):
    """The first release took a plain flock, on the same file."""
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
