import contextlib
import json
import logging
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import xxhash

from shardmill.console import say_once
from shardmill.errors import ShardmillError
from shardmill.loader.text_loader import TextLoader
from shardmill.readers import ReadOptions, names_hub_subset, plan_ranges, read_documents
from shardmill.readers.finding.locations import hub_inputs
from shardmill.readers.formats import parquet as parquet_format
from shardmill.storage import inputs
from shardmill.storage.folder import folders_to_read
from shardmill.storage.stores import http, retries
from shardmill.storage.stores.hub import HubStore
from tests.datasets import byte_tokenizer
from tests.hub import COMMIT, hub_server
from tests.readers.reading import jsonl, noise, parquet, read, write
from tests.servers import http_server

REPO = "someone/web"
CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
- config_name: sample-10BT
  data_files:
  - {split: train, path: sample/10BT/*}
- config_name: '2023'
  data_files:
  - {split: '7', path: data/test-*}
---
"""
SAMPLE = noise(1000)


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "repo"
    write(root / "README.md", CARD)
    for split in ("train", "test"):
        write(root / f"data/{split}-0.parquet", parquet({"text": [split]}))
    for n in range(5):
        rows = {"text": SAMPLE[200 * n : 200 * (n + 1)]}
        write(root / f"sample/10BT/{n:03}.parquet", parquet(rows, row_group_size=20))
    write(root / "extra/a b.jsonl", jsonl(["extra"]))
    write(root / "extra/README.md", "About")
    return root


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "cache"))
    with hub_server(REPO, folder, token="hf_test") as server:
        for name, value in (server.env | {"HF_TOKEN": "hf_test"}).items():
            monkeypatch.setenv(name, value)
        http.link_of.clear()  # each test stands for a new process
        parquet_format._footer_of.clear()
        http.serves_ranges.clear()
        yield server


def test_files_are_pinned_to_a_commit_and_listed_page_by_page(hub):
    files = hub_inputs(REPO, "sample/10BT/*.parquet")
    expected = [f"hf://datasets/{REPO}@{COMMIT}/sample/10BT/{n:03}.parquet" for n in range(5)]
    assert [file.path for file in files] == expected
    assert not hub.cdn.requests


def test_row_groups_come_from_the_second_host_which_sees_no_token(hub):
    hub.cdn.drop_every = 30_000
    result = read(f"hf://datasets/{REPO}/sample/*/*.parquet", range_bytes=50_000)
    assert result.texts == SAMPLE
    assert result.ranges > 20
    assert [headers["Range"] for headers in hub.resolves] == [None] * 5
    assert hub.cdn.denied == 0
    assert not any("Authorization" in headers for _, headers in hub.cdn.requests)


def first_texts(file_range):
    return next(read_documents(file_range, ReadOptions())).texts


def ranges_of(name):
    return list(plan_ranges(hub_inputs(REPO, name), ReadOptions(), 50_000))


@pytest.mark.slow
def test_threads_share_a_link_until_it_expires(hub):
    hub.link_seconds, hub.latency = 2, 0.05
    ranges = ranges_of("sample/10BT/000.parquet")
    with ThreadPoolExecutor(len(ranges)) as pool:
        before = list(pool.map(first_texts, ranges))
        assert len(hub.resolves) == 1
        time.sleep(2)
        assert list(pool.map(first_texts, ranges)) == before
    assert len(hub.resolves) == 2


@pytest.mark.parametrize("status", [403, 429])
def test_a_refusal_is_tried_again_with_a_request_of_the_same_size(hub, status):
    file_range = ranges_of("sample/10BT/000.parquet")[0]
    hub.cdn.requests.clear()
    hub.cdn.refusals += [status] * 3
    assert first_texts(file_range)[0] == SAMPLE[0]
    assert len({headers["Range"] for _, headers in hub.cdn.requests}) == 1
    assert len(hub.resolves) == (4 if status == 403 else 1)


def test_the_rate_limit_is_waited_out_and_a_token_suggested(hub, capsys, monkeypatch):
    def sleep(seconds):
        waits.append(seconds)
        hub.window_began -= seconds

    hub.resolves_allowed, waits = 2, []
    monkeypatch.setattr(retries, "sleep", sleep)
    say_once.cache_clear()
    assert read(f"hf://datasets/{REPO}/sample/*/*.parquet").texts == SAMPLE
    assert len(waits) == 2 and min(waits) > 200
    assert "set HF_TOKEN" in capsys.readouterr().err


@pytest.mark.parametrize("entry", ["machine 127.0.0.1", "default"])
def test_a_netrc_entry_yields_to_the_token(hub, tmp_path, monkeypatch, entry):
    monkeypatch.setenv("NETRC", str(write(tmp_path / "netrc", f"{entry} login me password x")))
    assert read(f"hf://datasets/{REPO}/data/*").texts == ["test", "train"]
    assert read(f"hf://datasets/{REPO}/extra/").texts == ["extra"]
    assert not any("Authorization" in headers for _, headers in hub.cdn.requests)


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_a_proxy_is_used_also_with_a_token(hub, tmp_path, monkeypatch, variable):
    [file] = hub_inputs(REPO, "data/test-*")
    with http_server(tmp_path / "empty") as proxy:
        monkeypatch.setenv(variable, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(ShardmillError, match="HTTP 404"):
            next(inputs.read_bytes(file))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert next(inputs.read_bytes(file)).startswith(b"PAR1")
    [(url, _)] = proxy.requests
    assert url.startswith(f"{hub.url}/datasets/")


def test_a_mirror_may_send_resolves_on_to_the_hub(folder, monkeypatch):
    with hub_server(REPO, folder) as hub, http_server(folder) as mirror:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        [file] = hub_inputs(REPO, "sample/10BT/003.parquet")
        mirror.redirect_to = hub.url
        monkeypatch.setenv("HF_ENDPOINT", mirror.url)
        http.link_of.clear()
        assert [next(inputs.read_bytes(file, n, n + 1)) for n in range(4)] == [
            b"P",
            b"A",
            b"R",
            b"1",
        ]
    assert [headers["Range"] for headers in hub.resolves] == [None]


def test_a_pasted_link_to_the_hub_is_not_resolved_for_each_range(folder):
    with hub_server(REPO, folder) as hub:
        url = f"{hub.url}/datasets/{REPO}/resolve/main/sample/10BT/000.parquet"
        result = read(url, range_bytes=50_000)
    assert result.texts == SAMPLE[:200] and result.ranges > 3
    assert len(hub.resolves) == 2


def test_streamed_text_resumes_after_a_commit_and_from_the_first_release(hub, folder, tmp_path):
    def loader():
        sources = {f"hf://datasets/{REPO}/sample/10BT/000.parquet": 1}
        return TextLoader(sources, byte_tokenizer(), seq_len=16, batch_size=2, prefetch=0)

    def next_from(state):
        resumed = loader()
        resumed.load_state_dict(state)
        return next(resumed).x.tolist()

    unbroken = loader()
    next(unbroken)
    state, expected = unbroken.state_dict(), next(unbroken).x.tolist()
    files = [["000.parquet", (folder / "sample/10BT/000.parquet").stat().st_size, COMMIT]]
    released = {"fingerprint": xxhash.xxh3_64_hexdigest(json.dumps(files).encode())}
    assert next_from(state | {"sources": [state["sources"][0] | released]}) == expected
    hub.publish(shutil.copytree(folder, tmp_path / "second"))
    assert next_from(state) == expected


@pytest.mark.parametrize(
    "revision", ["refs%2Fconvert%2Fparquet", "refs/convert/parquet", "release%2Fv1.0"]
)
def test_a_revision_may_have_slashes(hub, revision):
    assert read(f"hf://datasets/{REPO}@{revision}/data/*.parquet").texts == ["test", "train"]
    folder = folders_to_read(f"hf://datasets/{REPO}@{revision}/extra")[0]
    assert folder.read("README.md") == b"About"


def read_all_as_a_new_rank():
    folder = folders_to_read(f"hf://datasets/{REPO}/sample/10BT")[0]
    http.link_of.clear()
    assert [folder.read(name, 1, 4) for name in folder.listing()[0]] == [b"AR1"] * 5


def test_the_ranks_of_a_machine_share_links_that_no_other_user_can_read(hub, tmp_path):
    for _ in range(3):
        read_all_as_a_new_rank()
    assert len(hub.resolves) == 5
    hub.cdn.refusals.append(403)
    for _ in range(2):
        read_all_as_a_new_rank()
    assert len(hub.resolves) == 6
    [links] = (tmp_path / "cache").iterdir()
    signed = [path for path in links.iterdir() if b"Signature" in path.read_bytes()]
    assert links.stat().st_mode & 0o777 == 0o700
    assert [path.stat().st_mode & 0o777 for path in signed] == [0o600] * 5
    assert not any(b"hf_test" in path.read_bytes() for path in links.iterdir())


def test_a_link_is_not_shared_with_another_token_or_in_an_open_folder(hub, tmp_path, monkeypatch):
    read_all_as_a_new_rank()
    with monkeypatch.context() as patch, pytest.raises(ShardmillError, match="terms"):
        patch.setenv("HF_TOKEN", "hf_other")
        read_all_as_a_new_rank()
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "open"))
    (links := tmp_path / f"open/hub-links-{os.getuid()}").mkdir(parents=True)
    links.chmod(0o755)
    read_all_as_a_new_rank()
    assert len(hub.resolves) == 10 and not list(links.iterdir())


@pytest.mark.parametrize("on_one_machine", [True, False])
def test_ranks_that_want_a_link_together_ask_once(hub, tmp_path, on_one_machine):
    from torch.distributed import HashStore

    from shardmill.training.hub_links import sharing_hub_links

    [file], hub.latency = hub_inputs(REPO, "data/test-*"), 0.05
    sharing = contextlib.nullcontext() if on_one_machine else sharing_hub_links(HashStore())
    with sharing, ThreadPoolExecutor(8) as ranks:
        links = set(ranks.map(HubStore().resolve, [file.address] * 8))
    assert len(links) == len(hub.resolves) == 1
    assert (tmp_path / "cache").exists() == on_one_machine


@pytest.mark.soak
def test_eight_ranks_read_a_thousand_shards_under_the_limit(tmp_path):
    program = """if True:
        import random, sys
        from shardmill.storage.folder import folders_to_read
        folder = folders_to_read(sys.argv[1])[0]
        names = random.sample([f"{n}{end}.gz" for n in range(1000) for end in "ab"], 2000)
        assert list(folder.each(folder.read, names)) == [name.encode() for name in names]
    """
    for name in (f"{n}{end}.gz" for n in range(1000) for end in "ab"):  # a shard and a sidecar
        write(tmp_path / "repo" / name, name)
    with hub_server(REPO, tmp_path / "repo") as hub:
        env = os.environ | hub.env | {"SHARDMILL_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-c", program, f"hf://datasets/{REPO}"]
        ranks = [subprocess.Popen(command, env=env) for _ in range(8)]
        assert [rank.wait() for rank in ranks] == [0] * 8
    assert 2000 <= hub.in_window < 2100


def test_no_link_or_token_is_logged(hub, caplog):
    with caplog.at_level(logging.DEBUG):
        read_all_as_a_new_rank()
    assert "Signature" not in caplog.text and "hf_test" not in caplog.text


def test_a_busy_hub_is_asked_again(hub):
    hub.refusals += [503, 429]
    assert len(hub_inputs(REPO, "data/*")) == 2
    assert not hub.refusals


def test_a_folder_is_read_as_a_local_one(hub):
    assert read(f"hf://datasets/{REPO}/extra/").texts == ["extra"]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("hf:someone/else", "was not found"),
        (f"hf:{REPO}@v9", "no such revision"),
        (f"hf://datasets/{REPO}/none/*.parquet", "no file of the Hub dataset"),
        ("hf:a/b/c", "write a Hub dataset as"),
    ],
)
def test_mistakes(hub, source, problem):
    with pytest.raises(ShardmillError, match=problem):
        read(source)


def test_only_the_hub_can_say_what_is_a_subset(hub, monkeypatch):
    for source in ("corpus:2", f"hf:{REPO}", f"hf:{REPO}:a:b:2", f"hf://datasets/{REPO}/data/*:2"):
        assert not names_hub_subset(source)
    assert not hub.requests
    with pytest.raises(ShardmillError, match="was not found"):
        names_hub_subset("hf:someone/else:2023")
    monkeypatch.setattr(retries, "sleep", lambda seconds: None)
    hub.refusals += [503] * 12
    with pytest.raises(ShardmillError, match="gave up"):
        names_hub_subset(f"hf:{REPO}:2023")


def test_a_gated_dataset_says_how_to_get_in(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    with pytest.raises(ShardmillError, match="Accept the dataset's terms"):
        read(f"hf://datasets/{REPO}/extra/*.jsonl")


@pytest.mark.slow
def test_configs_and_splits_come_from_the_card(hub, tmp_path):
    # `datasets` reads the endpoint when it is imported, so this takes a process of its own.
    program = """if True:
        import sys
        from shardmill.errors import ShardmillError
        from shardmill.readers import names_hub_subset
        from tests.readers.reading import read
        ends = [":2023", "@main:2023", ":2023:7", "::test", ":2024", ":0.5", ":2023:8", "::2"]
        print(*(end for end in ends if names_hub_subset("hf:someone/web" + end)))
        for source in sys.argv[1:]:
            try:
                texts = read(source).texts
                print(len(texts), texts[0])
            except ShardmillError as error:
                print(error)
    """
    endings = ["", ":sample-10BT", "@main:default:test", "::nope", ":nope"]
    run = subprocess.run(
        [sys.executable, "-c", program, *(f"hf:{REPO}{ending}" for ending in endings)],
        env=os.environ | {"HF_HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
        check=True,
    )
    subsets, default, sample, test, no_split, no_config = run.stdout.splitlines()
    assert subsets == ":2023 @main:2023 :2023:7 ::test"
    assert (default, sample, test) == ("1 train", f"1000 {SAMPLE[0]}", "1 test")
    assert "reading the split train, and not test" in run.stderr
    assert "no split 'nope'" in no_split and "train, test" in no_split
    assert "needs one of its configs" in no_config and "sample-10BT" in no_config
