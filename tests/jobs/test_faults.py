"""Whatever strikes a job, nothing partial looks finished, and the same command carries on."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time

import psutil
import pytest

import shardmill
from tests.commands import attempt, contents, finish, refused, run, start
from tests.marks import soak

pytestmark = pytest.mark.slow
# The job that is struck has real workers all the same, since it is a process of its own.
CARRIES_ON_INLINE = pytest.mark.usefixtures("inline_workers")
JOBS = pytest.mark.parametrize("job", ["prep", soak("retokenize")])


def assert_nothing_partial(out, trial):
    visible = {name: data for name, data in contents(out).items() if ".shardmill" not in name}
    assert all(trial.result[name] == data for name, data in visible.items())
    if "manifest.json" in visible:
        assert visible == trial.result
    else:
        with pytest.raises(shardmill.ShardmillError):
            shardmill.open(out)


def assert_carries_on(out, trial, *flags):
    run(*trial.arguments(out, *flags))
    assert contents(out) == trial.result


def survivors(group):
    def is_in_group(process):
        try:
            return os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE
        except (ProcessLookupError, psutil.Error):
            return False

    deadline = time.monotonic() + 10
    while (
        found := list(filter(is_in_group, psutil.process_iter()))
    ) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def stop_midway(out, trial):
    ended, _ = trial.run(out, point=len(trial.changes) // 2, kind="everything")
    assert ended.status == -signal.SIGKILL


def seeds():
    """`make test` strikes prep in each of the four ways, curate in two, and retokenize in one."""
    for job, usual in {"prep": (0, 5, 10, 15), "retokenize": (17,), "curate": (4, 14)}.items():
        for seed in range(20):
            yield (job, seed) if seed in usual else soak(job, seed)


@pytest.mark.parametrize(("job", "seed"), list(seeds()))
def test_killed_at_a_seeded_point(trials, tmp_path, job, seed):
    trial, out = trials[job], tmp_path / "out"
    # One point in each twentieth of the job, up to the manifest and a little past it.
    last = max(n for n, change in enumerate(trial.changes) if "manifest" in change) - 8
    point = 1 + int((seed + random.Random(seed).random()) * last / 20)
    kind = ("everything", "driver", "itself", "ctrl-c")[seed % 4]
    process = trial.start(out, point=point, kind=kind)
    ended = finish(process)
    assert ended.status != 0
    assert "Traceback" not in ended.err
    assert not survivors(process.pid)
    assert_nothing_partial(out, trial)
    assert_carries_on(out, trial, "--workers", 1 + seed % 3)


@pytest.mark.parametrize("change", ["open .manifest", "os.rename .manifest", "os.remove job.json"])
@CARRIES_ON_INLINE
def test_killed_as_it_finishes(trials, tmp_path, change):
    trial, out = trials["prep"], tmp_path / "out"
    ended, changes = trial.run(out, "--workers", 1, point=change, kind="everything")
    assert ended.status == -signal.SIGKILL
    assert any(made.startswith("open .manifest") for made in changes)
    assert_nothing_partial(out, trial)
    assert_carries_on(out, trial)


@pytest.mark.parametrize("point", [3, soak(6), 9, soak(25)])
@CARRIES_ON_INLINE
def test_killed_while_overwriting(trials, tmp_path, point):
    trial, out = trials["prep"], tmp_path / "out"
    run(*trial.arguments(out, "--shard-size", "70k"))
    assert trial.run(out, "--overwrite", point=point, kind="everything")[0].status != 0
    if (out / "manifest.json").exists():
        run("shardmill", "verify", out)
    assert_carries_on(out, trial, "--overwrite")


@JOBS
def test_only_the_segments_in_flight_are_done_again(trials, tmp_path, job):
    def parts(changes):
        return [c for c in changes if c.startswith("open ") and c.endswith("-train")]

    trial, out = trials[job], tmp_path / "out"
    in_stream = [part for part in parts(trial.changes) if "-0-" not in part]
    last = (in_stream or parts(trial.changes)[10:])[1]
    _, before = trial.run(out, point=trial.changes.index(last), kind="everything")
    ended, after = trial.run(out)
    assert "resuming" in ended.err
    assert len(parts(before)) > 4
    assert len(parts(before) + parts(after)) <= len(parts(trial.changes)) + 2
    assert contents(out) == trial.result


@JOBS
@pytest.mark.parametrize("loss", ["parts zeroed", "parts gone", "journal torn", "shard gone"])
@CARRIES_ON_INLINE
def test_what_a_power_cut_loses_is_made_again(trials, tmp_path, job, loss):
    trial, out = trials[job], tmp_path / "out"
    stop_midway(out, trial)
    parts, journal = list(out.glob(".shardmill/parts/*")), out / ".shardmill/journal/1"
    assert parts
    for part in parts if loss == "parts zeroed" else ():
        part.write_bytes(bytes(part.stat().st_size))
    if loss == "parts gone":
        shutil.rmtree(parts[0].parent)
    if loss == "journal torn":
        os.truncate(journal, journal.stat().st_size // 3)
    if loss == "shard gone":
        min(out.glob("*.bin")).unlink()
    assert_carries_on(out, trial)


@JOBS
@pytest.mark.parametrize("limit", [2_000, 30_000, 390_000])
@CARRIES_ON_INLINE
def test_a_file_size_limit(trials, tmp_path, job, limit):
    trial, out = trials[job], tmp_path / "out"

    def set_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    ended = finish(start(*trial.arguments(out), preexec_fn=set_limit))
    assert ended.status == 1
    assert ended.err.splitlines()[-1].startswith(f"error: {out}")
    assert "Make room" in ended.err
    assert_nothing_partial(out, trial)
    assert_carries_on(out, trial)


@JOBS
def test_a_disk_that_fills(trials, tmp_path, job):
    trial, out = trials[job], tmp_path / "out"
    mount = ["mount", "-t", "tmpfs", "tmpfs", tmp_path, "-o"]
    if subprocess.run([*mount, "size=1m"], capture_output=True).returncode:
        pytest.skip("this user may not mount a small disk")
    try:
        ended = attempt(*trial.arguments(out))
        assert "warning: " in ended.err and "No space left on device. Make room" in ended.err
        assert_nothing_partial(out, trial)
        subprocess.run([*mount, "remount,size=64m"], check=True)
        assert_carries_on(out, trial)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_two_jobs_cannot_share_a_folder(trials, tmp_path):
    trial, out = trials["prep"], tmp_path / "out"
    in_first_shard = 1 + next(n for n, change in enumerate(trial.changes) if ".origins" in change)
    first = trial.start(out, "--workers", 1, point=in_first_shard, kind="pause")
    try:
        os.waitid(os.P_PID, first.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        for flags in ([], ["--overwrite"]):
            assert "another job is writing" in refused(*trial.arguments(out, *flags))
    finally:
        os.killpg(first.pid, signal.SIGCONT)
    assert finish(first).status == 0
    assert contents(out) == trial.result


@CARRIES_ON_INLINE
def test_an_unfinished_job_refuses_other_settings_by_name(trials, tmp_path):
    trial, out = trials["prep"], tmp_path / "out"
    stop_midway(out, trial)
    message = refused(*trial.arguments(out, "--shard-size", "100k", "--tokenizer", "gpt2"))
    assert "--tokenizer was fitted, not gpt2; " in message
    assert "--shard-size was 200,000, not 100,000" in message
    assert_carries_on(out, trial, "--engine", "reference")


@pytest.mark.parametrize("change", ["open 1-0-train", "open .text_train_000001.bin.origins"])
@pytest.mark.parametrize("other", ["finished", "unfinished"])
@CARRIES_ON_INLINE
def test_a_job_whose_folder_was_given_to_another_stops(trials, tmp_path, change, other):
    trial, out = trials["prep"], tmp_path / "out"
    first = trial.start(out, "--workers", 1, point=change, kind="pause")
    try:
        os.waitid(os.P_PID, first.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        shutil.rmtree(out)
        flags = ["--max-tokens", "150k", "--shard-size", "50k", "--val-fraction", 0.5]
        if other == "finished":
            run(*trial.arguments(out, *flags))
        else:
            trial.run(out, *flags, point="open .manifest", kind="everything")
        before = contents(out)
    finally:
        os.killpg(first.pid, signal.SIGCONT)
    ended = finish(first)
    assert ended.status == 1 and "was deleted, or taken over" in ended.err
    assert "Traceback" not in ended.err
    # A scratch part may be written yet, but those are checksummed.
    after = contents(out)
    assert all("/parts/" in name for name in after | before if after.get(name) != before.get(name))
    run(*trial.arguments(out, *flags))
    run("shardmill", "verify", out)


@pytest.mark.parametrize("lost", ["text_train_000001.bin", "index/text_train_000001.bin.starts"])
@CARRIES_ON_INLINE
def test_no_manifest_is_written_over_a_missing_file(trials, tmp_path, lost):
    trial, out = trials["prep"], tmp_path / "out"
    job = trial.start(out, "--workers", 1, point="open .text_train_000002.bin.st", kind="pause")
    try:
        os.waitid(os.P_PID, job.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        (out / lost).unlink()
    finally:
        os.killpg(job.pid, signal.SIGCONT)
    ended = finish(job)
    assert ended.status == 1 and "text_train_000001.bin or its index was deleted" in ended.err
    assert_nothing_partial(out, trial)
    assert_carries_on(out, trial)
