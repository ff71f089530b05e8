"""Ray and S3, each a real server on loopback."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import shardmill
from shardmill.storage.folder import folder_at
from tests.commands import ROOT, contents, finish, manifest, refused, run, start, write_jsonl
from tests.curating import dataset, messy
from tests.hub import hub_server
from tests.marks import soak
from tests.references import prose
from tests.servers import s3_server

pytestmark = pytest.mark.slow

RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then binds to loopback, on Linux too
}
CLEANING = [
    *("--rules", "c4", "--thresholds", "min_sentences=off", "--dedup-spans", 20),
    *("--where", "digit > 0", "--top", "digit:0.8"),
]
SCRIPT = """
import sys, shardmill
from tests.references import prose
text, tokenizer, address = sys.argv[1:]
word = "river"
for number, source in enumerate([text, iter(prose(500))]):
    out, keep = f"s3://bucket/{number}", lambda row: word in row["text"]
    data = shardmill.prepare(source, out, tokenizer, filter=keep, ray=address, val_fraction=0)
    assert data.text(-1) == [t for t in prose(500) if word in t][-1]
    assert data.path == out
    print(len(data))
print(len(shardmill.retokenize(data, "s3://bucket/again", tokenizer)))
"""


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        server.fs.mkdir("bucket")
        yield server


@pytest.fixture(scope="module")
def cluster(s3):
    from ray.cluster_utils import Cluster

    with pytest.MonkeyPatch.context() as patch:
        # A worker that missed the endpoint must fail here, and not ask the real Hub.
        for name, value in (RAY_ENV | s3.env | {"HF_ENDPOINT": "http://127.0.0.1:9"}).items():
            patch.setenv(name, value)
        # Its dashboard process asks cloud metadata servers where it runs, even with reports off.
        patch.setattr("ray._private.services.start_api_server", lambda *_, **__: (None, None))
        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
        running = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        running.second = running.add_node(**node)
        try:
            yield running
        finally:
            running.shutdown()


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def download(s3, url):
    prefix = url.removeprefix("s3://") + "/"
    return {name.removeprefix(prefix): s3.fs.cat_file(name) for name in s3.fs.find(url)}


@pytest.mark.parametrize("job", [soak("prep"), "retokenize", soak("curate")])
def test_two_nodes_give_the_bytes_of_one_local_worker(cluster, trials, tmp_path, job):
    ended = finish(start(*trials[job].arguments(tmp_path), "--ray", cluster.address))
    assert ended.status == 0, ended.err
    assert contents(tmp_path) == trials[job].result


@pytest.mark.soak  # the lambda's test and curate's also write there
def test_ray_writes_to_s3(cluster, trials, s3):
    out = "s3://bucket/by-ray"
    ended = finish(start(*trials["prep"].arguments(out), "--ray", cluster.address))
    assert ended.status == 0, ended.err
    assert download(s3, out) == trials["prep"].result


def test_workers_that_are_killed_during_curates_passes_change_nothing(cluster, trials, tmp_path):
    process = start(*trials["curate"].arguments(tmp_path), "--ray", cluster.address)
    wait_for((tmp_path / ".shardmill/passes/tables/lengths").exists, process)
    for node in cluster.list_all_nodes():
        for child in psutil.Process(node.all_processes["raylet"][0].process.pid).children():
            with contextlib.suppress(psutil.Error):
                if "_Actor" in " ".join(child.cmdline()):
                    child.kill()
    ended = finish(process)
    assert ended.status == 0 and "lost a Ray worker" in ended.err, ended.err
    assert contents(tmp_path) == trials["curate"].result


@pytest.mark.parametrize("more", [[], pytest.param(CLEANING, marks=pytest.mark.soak)])
def test_curate_reads_and_writes_s3_on_ray(
    cluster, trials, s3, tmp_path, fitted, inline_workers, more
):
    """The sources are smaller than the trial's, since each request to this S3 is slow."""
    out, (texts, _) = f"s3://bucket/{tmp_path.name}/out", messy(300)
    arguments, local = trials["curate"].arguments(out), trials["curate"].arguments(tmp_path / "out")
    for at, name, own, weight in ((2, "web", texts[60:], 4), (3, "more", texts[:60], 1)):
        columns = {"digit": [number % 10 for number in range(len(own))]} if more else None
        dataset(tmp_path / name, own[10:], own[:10], fitted, columns=columns)
        url = f"s3://bucket/{tmp_path.name}/{name}"
        s3.fs.put(str(tmp_path / name), url, recursive=True)
        arguments[at], local[at] = f"{url}:{weight}", f"{tmp_path / name}:{weight}"
    run(*local, *more)
    expected = contents(tmp_path / "out")
    ended = finish(start(*arguments, *more, "--ray", cluster.address, env=s3.env))
    assert ended.status == 0, ended.err
    files = download(s3, out)
    assert files.keys() == expected.keys()
    differing = {name for name in files if files[name] != expected[name]}
    assert differing - {"edited.jsonl"} == {"manifest.json", "removed.jsonl"}  # they name sources
    if more:
        (removals,) = shardmill.report(out, out=f"s3://bucket/{tmp_path.name}/page.html").removals
        assert removals.edited and all(each.examples for each in removals.edited)


@pytest.mark.soak
def test_score_adds_a_column_in_s3_on_ray(cluster, s3, tmp_path):
    local, url = dataset(tmp_path / "web", prose(90), prose(9)), "s3://bucket/scored"
    s3.fs.put(str(local), "bucket/scored", recursive=True)
    for column in ("a=language", "b=language"):
        run("shardmill", "score", local, column, "--workers", 1)
        ended = finish(start("shardmill", "score", url, column, "--ray", cluster.address))
        assert ended.status == 0, ended.err
        assert download(s3, url) == contents(local)


def test_workers_get_the_hubs_token_and_endpoint(cluster, trials, tmp_path):
    trial = trials["prep"]
    with hub_server("someone/text", trial.template[1], token="hf_secret") as hub:
        arguments = ["prep", "hf://datasets/someone/text/*", *trial.arguments(tmp_path)[2:]]
        env = hub.env | {"HF_TOKEN": "hf_secret"}
        ended = finish(start(*arguments, "--ray", cluster.address, env=env))
    assert ended.status == 0, ended.err
    assert contents(tmp_path, "*.bin") == {
        k: v for k, v in trial.result.items() if k.endswith(".bin")
    }


def test_a_lambda_and_an_iterable_reach_ray_and_come_back_from_s3(cluster, tmp_path, fitted):
    text = write_jsonl(tmp_path / "a.jsonl", prose(500))
    argv = [sys.executable, "-c", SCRIPT, text, fitted, cluster.address]
    ended = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.split() == [str(sum("river" in text for text in prose(500)))] * 3


def test_the_parts_of_an_upload_are_equal(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    with folder_at("s3://bucket").create("large") as file:
        for megabytes in (20, 20, 33, 1):
            file.write(bytes(megabytes << 20))
    heads = (
        s3.fs.call_s3("head_object", Bucket="bucket", Key="large", PartNumber=n) for n in (1, 2, 3)
    )
    assert [head["ContentLength"] >> 20 for head in heads] == [32, 32, 10]


def test_a_node_that_is_killed_midway_changes_nothing(cluster, trials, tmp_path, inline_workers):
    (raylet,) = cluster.second.all_processes["raylet"]
    node = psutil.Process(raylet.process.pid)

    def is_at_work():
        with contextlib.suppress(psutil.Error):
            files = (file for child in node.children() for file in child.open_files())
            return any(file.path.startswith(str(on_ray)) for file in files)

    # Tiny shards make the job long enough for both nodes to join in.
    trial, local, on_ray = trials["prep"], tmp_path / "local", tmp_path / "ray"
    process = start(*trial.arguments(on_ray, "--shard-size", "2k"), "--ray", cluster.address)
    wait_for(is_at_work, process)
    for victim in [node, *node.children(recursive=True)]:
        victim.kill()
    ended = finish(process)
    assert ended.status == 0, ended.err
    assert "lost a Ray worker" in ended.err
    run(*trial.arguments(local, "--shard-size", "2k", "--workers", 1))
    assert contents(on_ray) == contents(local)


def test_s3_in_and_out_with_a_kill_between(trials, s3, tmp_path, styles, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    trial, out = trials["prep"], "s3://bucket/shards"
    s3.fs.put(str(trial.template[1]), "bucket/text", recursive=True)
    arguments = ["prep", "s3://bucket/text", *trial.arguments(out)[2:]]
    first = start(*arguments)
    wait_for(lambda: s3.fs.exists(f"{out}/text_train_000002.bin"), first)
    os.killpg(first.pid, signal.SIGSTOP)
    assert "another job is writing" in refused(*arguments)
    os.killpg(first.pid, signal.SIGKILL)
    finish(first)
    assert not s3.fs.exists(f"{out}/manifest.json")

    assert "resuming" in run(*arguments).err
    files = download(s3, out)
    assert files.keys() == trial.result.keys()
    differing = {name for name in files if files[name] != trial.result[name]}
    assert differing == {"manifest.json", "skipped.jsonl"}  # they name the inputs
    assert "nothing to do" in run(*arguments).out

    run("shardmill", "verify", out)
    run("retokenize", out, tmp_path, styles["superbpe"])
    for shard in manifest(tmp_path)["shards"]:
        assert contents(tmp_path)[shard["file"]] == trials["retokenize"].result[shard["file"]]


@pytest.mark.soak
def test_a_study_on_ray_gives_the_scores_of_one_here(cluster, tmp_path, inline_studies):
    from tests.studies.helpers import FLAGS, paragraphs, text_dataset

    prose = paragraphs("prose")
    arms = [text_dataset(tmp_path / name, prose[n : n + 50]) for name, n in [("a", 0), ("b", 50)]]
    command = ["ablate", *arms, "--val-set", write_jsonl(tmp_path / "held.jsonl", prose[95:110])]
    command += [*FLAGS, "--seeds", 2, "--json"]
    there = finish(
        start("shardmill", *command, "--out", tmp_path / "ray", "--ray", cluster.address)
    )
    assert there.status == 0, there.err
    here = run("shardmill", *command, "--out", tmp_path / "here")
    for key in ("arms", "sets"):
        assert json.loads(there.out)[key] == json.loads(here.out)[key]
