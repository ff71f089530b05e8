"""An old dataset goes only once the new one is complete, and nothing outside the output goes."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import shardmill
from shardmill.storage.folder import Folder
from tests.commands import (
    attempt,
    contents,
    manifest,
    refused,
    run,
    states_during,
    stop_after,
    write_jsonl,
    write_llmc,
)
from tests.datasets import FIXTURES, make_dataset
from tests.servers import s3_server

pytestmark = pytest.mark.usefixtures("inline_workers")
TOKENIZER = FIXTURES / "v1/dataset/text/tokenizer"
OUT, ELSEWHERE = Path("out"), Path("elsewhere")
SHARD = "source/data_train_000001.bin"


def prep(*flags, source="text.jsonl", out="out"):
    return ["prep", source, "--out", out, "--tokenizer", TOKENIZER, *flags]


def curate(*flags):
    return ["shardmill", "curate", "source", *flags, "--out", "out"]


def convert(source=SHARD, out="out/x.bin", to="megatron"):
    return ["shardmill", "convert", source, out, "--to", to]


def visible(folder):
    return {name: data for name, data in contents(folder).items() if "/." not in f"/{name}"}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("text.jsonl"), [f"Sack {number} of flour" for number in range(20)])
    make_dataset("source", [b"grain", b"chaff", b"flour"], [b"mill"])
    ELSEWHERE.mkdir()


def write_long_input(last_line=""):
    path = write_jsonl(Path("long.jsonl"), [f"{n} " + "the mill turns " * 99 for n in range(150)])
    path.write_text(path.read_text() + last_line)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (curate("--decontaminate", "short.jsonl"), "short.jsonl"),
        (curate("--min-doc-tokens", 99), "no train document"),
        (
            ["shardmill", "curate", "source:1", "more:1", "--out", "out", "--max-tokens", "1M"],
            "mix",
        ),
        (prep(source="empty.jsonl"), "no documents"),
        (prep("--text-field", "body"), "body"),
        (prep("--where", 'text == "none"'), "no documents"),
        (prep("--max-tokens", 2), "--max-tokens"),
        (prep("--shard-size", "20k", source="long.jsonl"), "line 151"),
        (["retokenize", "more", "out", TOKENIZER], "damaged"),
    ],
)
def test_a_refused_overwrite_leaves_the_old_dataset(command, cause):
    write_jsonl(Path("short.jsonl"), ["a"])
    write_jsonl(Path("empty.jsonl"), [""])
    write_long_input("{broken\n")
    shard = make_dataset("more", [b"bran", b"meal"]) / "data_train_000001.bin"
    if cause == "damaged":
        shard.write_bytes(shard.read_bytes()[:-2] + b"z\0")
    run(*prep())
    before = contents(OUT)
    assert cause in refused(*command, "--overwrite")
    assert visible(OUT) == before
    assert len(shardmill.open(OUT)) > 0
    assert "nothing to do" in run(*prep()).out


def test_a_replacement_that_failed_late_carries_on():
    write_long_input("{broken\n")
    command = prep("--shard-size", "20k", source="long.jsonl")
    run(*prep())
    refused(*command, "--overwrite")
    assert "unfinished job that was to replace" in run(*prep()).err
    assert "add --overwrite" in refused(*command)
    assert "resuming out" in run(*command, "--overwrite", "--on-error", "skip").err
    run(*prep("--shard-size", "20k", "--on-error", "skip", source="long.jsonl", out="fresh"))
    assert contents(OUT) == contents(Path("fresh"))


def test_a_full_disk_leaves_another_programs_file_open(monkeypatch):
    def replace(source, target, real=os.replace):
        if str(target).endswith("manifest.json"):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    write_llmc(OUT / "x.bin", [50256, 464, 3939])
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        assert "Make room" in refused(*convert(), "--overwrite")
    assert shardmill.open(OUT / "x.bin").num_tokens == 3
    assert "add --overwrite" in refused(*convert())
    run(*convert(), "--overwrite")
    assert shardmill.open(OUT / "x.bin").text(0) == "grain"


@pytest.mark.parametrize("kind", ["folder", "file"])
def test_a_kill_at_any_moment_leaves_the_old_dataset_or_the_new(kind):
    def command(folder, is_new=True):
        if kind == "file":
            return convert(out=folder / "x.bin", to="llmc" if is_new else "megatron")
        return prep("--shard-size", 200 if is_new else 150, "--val-fraction", 0, out=folder)

    run(*command(OUT, is_new=False))
    run(*command(Path("fresh")))
    old, new = contents(OUT), contents(Path("fresh"))
    states = states_during(lambda: run(*command(OUT), "--overwrite"), OUT)
    assert contents(OUT) == new
    between = [state for state in states if visible(state) not in (old, new)]
    assert 0 < len(between) < len(states) - 5
    for state in states:
        if state in between:
            with pytest.raises(shardmill.ShardmillError, match="is unfinished"):
                shardmill.open(state / "x.bin" if kind == "file" else state)
        ended = run(*command(state), "--overwrite")
        assert state not in between or "nothing to do" in ended.out
        assert contents(state) == new


def test_only_a_job_that_may_overwrite_ends_a_swap_while_the_old_dataset_is_whole():
    run(*prep("--shard-size", 150))
    old = contents(OUT)
    states = states_during(lambda: run(*prep("--shard-size", 200), "--overwrite"), OUT)
    decided = [s for s in states if visible(s) == old and (s / ".shardmill/manifest.json").exists()]
    assert decided
    for state in decided:
        assert "nothing to do" in run(*prep("--shard-size", 150, out=state)).out
        assert visible(state) == old
    assert all((state / "tokenizer/tokenizer.json").exists() for state in states)


def test_a_folder_under_a_new_shards_name_stops_the_swap_before_it_begins():
    run(*prep())
    before = contents(OUT)
    (OUT / "text_train_000002.bin").mkdir()
    assert "000002.bin is in the way" in refused(*prep("--shard-size", 200, "--overwrite"))
    assert visible(OUT) == before


@pytest.mark.slow
def test_an_object_store_keeps_the_old_dataset_until_it_has_moved_a_file(monkeypatch):
    def failing_move(successes):
        real, left = Folder.move, iter(range(successes))

        def move(self, name, target):
            if next(left, None) is None:
                raise PermissionError(errno.EACCES, "Access Denied")
            real(self, name, target)

        with monkeypatch.context() as patch:
            patch.setattr(Folder, "move", move)
            assert "Access Denied" in refused(*prep("--overwrite", out=url))

    url = "s3://mill/out"
    with s3_server() as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        s3.fs.mkdir("mill")
        run(*prep("--shard-size", 200, out=url))
        failing_move(0)
        assert "2 shards" in run("shardmill", "verify", url).out
        failing_move(3)
        assert "is unfinished" in refused("shardmill", "verify", url)
        run(*prep("--overwrite", out=url))
        stored = {name.removeprefix("mill/out/"): s3.fs.cat(name) for name in s3.fs.find(url)}
    run(*prep())
    assert stored == contents(OUT)


def move_out(name):
    """Move something out of the output, and leave a link to it."""
    target = (ELSEWHERE / "moved").absolute()
    if not (OUT / name).exists():
        write_jsonl(OUT / name / "lock", ["theirs"])
    (OUT / name).rename(target)
    (OUT / name).symlink_to(target)
    return contents(ELSEWHERE)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((prep(), name) for name in ("index", "tokenizer", ".shardmill", ".shardmill/new")),
        *((convert(), f"x.bin.shardmill{name}") for name in ("", "/index", "/.shardmill")),
        *((curate("--dry-run"), name) for name in (".shardmill", ".shardmill/dry-run")),
        (curate(), ".shardmill/passes"),
        (convert("source", "out/x.jsonl", "jsonl"), ".x.jsonl.converting"),
        (convert("source", "out/x.jsonl", "jsonl"), ".x.jsonl.converting/files"),
    ],
)
def test_no_link_is_followed_out_of_the_output(command, name):
    run(*command)
    outside, inside = move_out(name), visible(OUT)
    assert f"out/{name} is a link" in refused(*command, "--overwrite")
    assert (contents(ELSEWHERE), visible(OUT)) == (outside, inside)


@pytest.mark.parametrize("name", ["lock", "parts", "journal", "journal/1", "job.json"])
def test_a_resumed_job_follows_no_link(name):
    write_long_input()
    stop_after(1, *prep(source="long.jsonl"))
    outside = move_out(f".shardmill/{name}")
    assert f"{name} is a link" in refused(*prep(source="long.jsonl"))
    assert contents(ELSEWHERE) == outside


@pytest.mark.parametrize("name", ["manifest.json", "text_train_000001.bin"])
def test_a_file_that_is_a_link_is_replaced_and_its_target_stays(name):
    run(*prep())
    outside = move_out(name)
    Path("link").symlink_to(OUT)
    run(*prep("--shard-size", 200, "--overwrite", out="link"))
    run("shardmill", "verify", OUT)
    assert contents(ELSEWHERE) == outside and Path("link").is_symlink()


def test_export_follows_no_link():
    command = ["shardmill", "export", FIXTURES / "v1/export", OUT]
    run(*command)
    move_out("config.json")
    outside = contents(ELSEWHERE)
    run(*command, "--dtype", "bf16")
    (OUT / ".partial").symlink_to(ELSEWHERE.absolute())
    assert ".partial is a link" in refused(*command)
    assert contents(ELSEWHERE) == outside


def test_fit_tokenizer_never_replaces_its_source():
    flags = ["--vocab-size", 260, "--out", "text.jsonl", "--overwrite"]
    assert "also a source" in refused("shardmill", "fit-tokenizer", "text.jsonl", *flags)


@pytest.mark.parametrize("name", ["notes.txt", "linked/mine", "../elsewhere/mine"])
@pytest.mark.parametrize("listed_in", ["manifest.json", "doomed.json", "job.json"])
def test_a_list_of_files_cannot_claim_the_users_own(listed_in, name):
    run(*prep())
    mine = [write_jsonl(path, ["mine"]) for path in (OUT / "notes.txt", ELSEWHERE / "mine")]
    (OUT / "linked").symlink_to(ELSEWHERE.absolute())
    fields = manifest(OUT)
    fields["files"][name] = fields.pop("checksum")
    path, stated = {
        "manifest.json": (OUT, fields),
        "doomed.json": (
            OUT / ".shardmill",
            [name, *contents(OUT, "[it]*/*"), "text_train_000001.bin"],
        ),
        "job.json": (OUT / ".shardmill", {"file_pattern": ".*"}),
    }[listed_in]
    (OUT / "manifest.json").unlink()
    path.mkdir(exist_ok=True)
    (path / listed_in).write_text(json.dumps(stated))
    ended = attempt(*prep("--overwrite"))
    assert ended.status == 0 or f"{listed_in} is damaged" in ended.err
    assert all(path.exists() for path in mine)


def test_a_renamed_file_does_not_claim_its_old_name():
    run(*convert(to="llmc"))
    for ending in ("bin", "bin.shardmill"):
        shutil.move(OUT / f"x.{ending}", OUT / f"y.{ending}")
    (OUT / "x.bin").write_text("mine")
    run(*convert(out="out/y.bin", to="llmc"), "--overwrite")
    assert (OUT / "x.bin").read_text() == "mine"


@pytest.mark.parametrize("change", [{"name": "../up"}, {"inputs": [5]}, {"settings": None}])
def test_a_bad_key_of_job_json_is_named(change):
    write_long_input()
    stop_after(1, *prep(source="long.jsonl"))
    path = OUT / ".shardmill/job.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert f"job.json is damaged: {next(iter(change))}" in refused(*prep(source="long.jsonl"))
