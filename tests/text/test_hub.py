import os
import subprocess
import sys

import pytest

from shardmill.errors import ShardmillError
from shardmill.text import ReadOptions, hub_inputs, plan_pieces, read_documents
from tests.servers import COMMIT, hub_server
from tests.text.reading import jsonl, noise, parquet, read, write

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
def hub(folder, monkeypatch):
    with hub_server(REPO, folder, token="hf_test") as server:
        for name, value in (server.env | {"HF_TOKEN": "hf_test"}).items():
            monkeypatch.setenv(name, value)
        yield server


def test_files_are_pinned_to_a_commit_and_listed_page_by_page(hub):
    files = hub_inputs(REPO, "sample/10BT/*.parquet")
    expected = [f"hf://datasets/{REPO}@{COMMIT}/sample/10BT/{n:03}.parquet" for n in range(5)]
    assert [file.path for file in files] == expected
    assert not hub.cdn.requests


def test_row_groups_come_from_the_second_host_which_sees_no_token(hub):
    hub.cdn.drop_every = 30_000
    result = read(f"hf://datasets/{REPO}/sample/*/*.parquet", piece_bytes=50_000)
    assert result.texts == SAMPLE
    assert result.pieces > 20
    assert len([path for path, _ in hub.requests if "/resolve/" in path]) == 5
    for path, headers in hub.cdn.requests:
        assert path.endswith("?Signature=a%2Fb") and "Authorization" not in headers


def test_an_expired_link_is_renewed(hub):
    options = ReadOptions()
    piece = next(plan_pieces(hub_inputs(REPO, "sample/10BT/000.parquet"), options, 50_000))
    hub.cdn.refusals.append(403)
    assert next(read_documents(piece, options)).texts[0] == SAMPLE[0]


def test_links_that_hold_for_one_range_cost_only_a_redirect(hub):
    hub.signs_ranges = True
    assert read(f"hf://datasets/{REPO}/sample/*/000.parquet", piece_bytes=50_000).pieces > 3
    requests, hub.signs_ranges = len(hub.cdn.requests), False
    hub.cdn.requests.clear()
    read(f"hf://datasets/{REPO}/sample/*/001.parquet", piece_bytes=50_000)
    assert len(hub.cdn.requests) < requests < 3 * len(hub.cdn.requests)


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
        from tests.text.reading import read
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
    default, sample, test, no_split, no_config = run.stdout.splitlines()
    assert (default, sample, test) == ("1 train", f"1000 {SAMPLE[0]}", "1 test")
    assert "reading the split train, and not test" in run.stderr
    assert "no split 'nope'" in no_split and "train, test" in no_split
    assert "needs one of its configs" in no_config and "sample-10BT" in no_config
