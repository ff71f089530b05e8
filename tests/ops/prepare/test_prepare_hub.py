"""`prep fineweb` against the Hub as it behaves."""

import gzip
import os
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.jobs.job import Inputs, Plan, ShardLimits
from shardmill.jobs.schedule import Scheduler
from shardmill.jobs.state import JobState
from shardmill.jobs.tasks import Task
from tests.commands import contents, finish, start, write_jsonl
from tests.hub import COMMIT, hub_server
from tests.references import prose

pytestmark = pytest.mark.slow

REPO = "HuggingFaceFW/fineweb"
FILES = 3


def write_file(repo, number, texts):
    path = repo / f"sample/10BT/{number:03}_00000.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"text": texts, "id": range(len(texts))}), path, row_group_size=100)


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("repo"), prose(9000)
    for number in range(FILES):
        write_file(folder, number, texts[number::FILES])
    return folder


@pytest.fixture(scope="module")
def prep(fitted):
    def launch(out, *flags, env=()):
        size = ["--shard-size", "100k", "--workers", 2, "--tokenizer", fitted]
        return start("prep", "fineweb", "--out", out, *size, *flags, env=env)

    return launch


@pytest.fixture(scope="module")
def from_disk(prep, repo, tmp_path_factory):
    out = tmp_path_factory.mktemp("from-disk")
    assert finish(prep(out, "--input", repo / "sample/10BT")).status == 0
    return data_of(out)


@pytest.fixture
def hub(repo):
    with hub_server(REPO, repo) as server:
        yield server


def data_of(out):
    """All but the manifest, which names the inputs."""
    return {name: data for name, data in contents(out).items() if name != "manifest.json"}


def wait_for(condition, process):
    deadline = time.monotonic() + 60
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def kill_midway(hub, prep, out):
    hub.slow_down(latency=0.1)
    process = prep(out, env=hub.env)
    wait_for((out / "fineweb_train_000002.bin").exists, process)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process)
    assert not (out / "manifest.json").exists()
    hub.slow_down(latency=0)


def commit_a_readme(hub, folder):
    shutil.copytree(hub.folder, folder)
    (folder / "README.md").write_text("Edited")
    hub.publish(folder)
    return folder


def test_each_file_is_resolved_once_and_downloads_overlap(hub, prep, from_disk, tmp_path):
    hub.slow_down(latency=0.05)
    ended = finish(prep(tmp_path, env=hub.env))
    assert ended.status == 0, ended.err
    assert data_of(tmp_path) == from_disk
    assert [headers["Range"] for headers in hub.resolves] == [None] * FILES
    assert hub.cdn.denied == 0
    assert hub.cdn.most_at_once > 4  # more than one for each worker


def test_one_stream_takes_one_worker(fitted, tmp_path):
    packed = write_jsonl(tmp_path / "repo/a.jsonl.gz", prose(3000))
    packed.write_bytes(gzip.compress(packed.read_bytes()))
    with hub_server(REPO, packed.parent) as hub:
        hub.slow_down(latency=0.05)
        flags = ["--out", tmp_path / "out", "--tokenizer", fitted, "--workers", 4]
        ended = finish(start("prep", f"hf://datasets/{REPO}/*.gz", *flags, env=hub.env))
    assert ended.out.endswith(" 1 worker\n"), ended


def test_no_worker_stands_idle_while_a_task_is_set_aside_for_another():
    tasks = [Task(number, 0, 30 << 20, None, prefetch=True) for number in range(8)]
    writer = SimpleNamespace(keeps_documents_whole=False)
    inputs = Inputs([{"size": task.size} for task in tasks])
    limits = ShardLimits(100)
    job = SimpleNamespace(inputs=inputs, limits=limits, task_bytes=16 << 20, segment_bytes=8 << 20)
    schedule = Scheduler(job, Plan(lambda _: tasks), JobState(writer, limits))
    requests = [schedule.next_request(worker, 8) for worker in range(8)]
    assert sorted(request.segment.task for request in requests) == [*range(8)]


def test_links_that_expire_and_a_faulty_cdn_change_nothing(hub, prep, from_disk, tmp_path):
    hub.slow_down(latency=0.1)
    hub.link_seconds = 0.5
    hub.cdn.refusals += [403, 503, 403]
    ended = finish(prep(tmp_path, env=hub.env))
    assert ended.status == 0, ended.err
    assert data_of(tmp_path) == from_disk
    assert hub.cdn.denied > 0


def test_workers_finish_a_file_while_the_next_cannot_be_planned(hub, prep, from_disk, tmp_path):
    gate = hub.gates["001_00000.parquet"] = threading.Event()
    process = prep(tmp_path, env=hub.env)
    shards = sum(name.endswith(".bin") for name in from_disk)
    try:
        wait_for(lambda: len(list(tmp_path.glob("*.bin"))) >= (shards - 1) // FILES, process)
    finally:
        gate.set()
    assert finish(process).status == 0
    assert data_of(tmp_path) == from_disk


def test_a_new_commit_with_the_same_files_changes_nothing(hub, prep, from_disk, tmp_path):
    out = tmp_path / "out"
    kill_midway(hub, prep, out)
    commit_a_readme(hub, tmp_path / "second")
    ended = finish(prep(out, env=hub.env))
    assert ended.status == 0 and "resuming" in ended.err, ended.err
    assert data_of(out) == from_disk

    commit_a_readme(hub, tmp_path / "third")
    assert "nothing to do" in finish(prep(out, env=hub.env)).out


def test_other_content_of_the_same_size_is_refused_with_the_way_back(
    hub, prep, from_disk, tmp_path
):
    out = tmp_path / "out"
    kill_midway(hub, prep, out)
    edited = commit_a_readme(hub, tmp_path / "second") / "sample/10BT/001_00000.parquet"
    edited.write_bytes(edited.read_bytes().replace(b"parquet-cpp", b"parquet-CPP"))
    ended = finish(prep(out, env=hub.env))
    assert ended.status == 1 and "001_00000.parquet has changed." in ended.err
    assert f"{REPO}@{COMMIT}" in ended.err

    earlier = f"hf://datasets/{REPO}@{COMMIT}/sample/10BT/"
    assert "resuming" in finish(prep(out, "--input", earlier, env=hub.env)).err
    assert data_of(out) == from_disk
