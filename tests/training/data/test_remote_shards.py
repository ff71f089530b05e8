"""`--shards` with an address."""

import pytest

from shardmill import Run
from shardmill.errors import ShardmillError
from shardmill.training.trainer import Trainer
from tests.commands import contents, run
from tests.loader.fetch.remote.test_cache import copies, wait_until
from tests.servers import http_server
from tests.training.runs import column, rewind, train

pytestmark = pytest.mark.slow


def test_a_run_learns_the_same_from_afar_and_may_move_to_a_disk(
    code, tmp_path, capsys, monkeypatch
):
    def save_once_cached(*arguments, save=Trainer.save, **keywords):
        """A thread fills the cache, and three steps may end before it has a file."""
        wait_until(lambda: copies(tmp_path / "cache"))
        save(*arguments, **keywords)

    flags = "--steps 6 --save-every 3 --keep-checkpoints 2 --document-mask"
    local, out = train(tmp_path / "local", f"--shards {code} {flags}"), tmp_path / "remote"
    with http_server(code.parent, drop_every=1000) as web:
        url = web.url.replace("//", "//me:hunter2@") + f"/{code.name}"
        remote = train(out, f"--shards {url} {flags}")
        assert column(remote) == column(local)
        assert column(remote, "val_loss") == column(local, "val_loss")
        assert "hunter2" not in capsys.readouterr().err
        assert not any(b"hunter2" in data for data in contents(out).values())

        rewind(out, 3)
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "save", save_once_cached)
            assert column(train(out, f"--cache-dir {tmp_path}/cache")) == column(local)
        assert any((tmp_path / "cache").glob("*/*"))
        traced = [run("shardmill", "trace", r, "--step", 5).out for r in (out, tmp_path / "local")]
        assert traced[0] == traced[1]
        scores = Run(out).evaluate(url, limit=500)
        assert scores["loss"] == Run(out).evaluate(code, limit=500)["loss"]
        assert "hunter2" not in f"{scores} {capsys.readouterr()}"
    rewind(out, 3)
    assert column(train(out, f"--shards {code}")) == column(local)


def test_a_pattern_is_one_source_and_a_val_file_from_the_shell_is_refused(code, tmp_path):
    whole = train(tmp_path / "whole", f"--shards {code} --steps 2")
    assert column(train(tmp_path / "pattern", f"--shards {code}/*.bin --steps 2")) == column(whole)
    assert column(train(tmp_path / "pattern", "--steps 3"))[:2] == column(whole)
    files = " ".join(map(str, sorted(code.glob("*.bin"))))
    with pytest.raises(ShardmillError, match=r"val_000000\.bin is held-out data"):
        train(tmp_path / "files", f"--shards {files} --dry-run")
