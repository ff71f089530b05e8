"""A flag is obeyed or refused, by every command and for every kind of shard."""

import inspect
import json
import re
from unittest import mock

import numpy as np
import pytest

import shardmill
from shardmill.ops.convert.convert import convert
from tests.commands import attempt, manifest, refused, run, write_bare, write_llmc
from tests.datasets import make_dataset
from tests.shards.layouts import (
    in_rows,
    write_datatrove,
    write_dolma,
    write_litdata,
    write_megatron,
)

pytestmark = pytest.mark.usefixtures("warm_tokenizers")

KINDS = [
    "llmc", "npy", "raw", "megatron", "packed rows", "no documents", "no delimiters", "datatrove",
    "dolma", "litdata", "stamp", "manifest", "manifest of megatron", "file of a manifest",
]  # fmt: skip
TEXTS = [f"No. {number}: " + "the mill turns " * (number % 5) + "on" for number in range(24)]
EOS, COLON, ABSENT = 399, ":", "~"


@pytest.fixture(scope="module")
def sources(tmp_path_factory, fitted):
    root, tokenizer = tmp_path_factory.mktemp("sources"), shardmill.load_tokenizer(fitted)
    bodies = [tokenizer.encode(text).tolist() for text in TEXTS]
    after = [[*tokens, EOS] for tokens in bodies]
    before = np.concatenate([[EOS, *tokens] for tokens in bodies])
    paths = {kind: root / kind for kind in KINDS}
    write_llmc(paths["llmc"] / "a.bin", before)
    paths["npy"].mkdir()
    np.save(paths["npy"] / "a_train_000001.npy", before.astype("<u2"))
    write_bare(paths["raw"] / "a.bin", np.concatenate(after))
    write_megatron(paths["megatron"] / "a", after)
    write_megatron(paths["packed rows"] / "a", in_rows(after, 50))
    write_megatron(paths["no documents"] / "a", after, [0])
    write_megatron(paths["no delimiters"] / "a", bodies)
    write_datatrove(paths["datatrove"] / "a.ds", after)
    write_dolma(paths["dolma"] / "a.npy", after)
    write_litdata(paths["litdata"], [after])
    for kind in ("stamp", "manifest", "file of a manifest"):
        make_dataset(paths[kind], bodies, tokenizer=tokenizer)
    (paths["stamp"] / "manifest.json").unlink()
    paths["file of a manifest"] /= "data_train_000001.bin"
    convert(str(paths["manifest"]), str(paths["manifest of megatron"]), "megatron")
    return paths


def opened(path, **keywords):
    """What `open`, info, show and verify make of some keywords. They must all agree."""
    flags = [word for keyword, value in keywords.items() for word in (f"--{keyword}", value)]
    ended = [attempt("shardmill", name, path, *flags) for name in ("show", "verify")]
    facts = attempt("shardmill", "info", path, "--json", *flags)
    try:
        data = shardmill.open(path, **keywords)
    except shardmill.ShardmillError:
        assert all(end.status for end in [*ended, facts])
        return None
    facts = json.loads(facts.out)
    assert (facts["delimiter"], facts["delimiter_side"]) == (data.delimiter, data.delimiter_side)
    return facts


@pytest.mark.parametrize("kind", KINDS)
def test_the_flags_that_say_what_shards_hold(sources, fitted, kind):
    path, tokenizer = sources[kind], shardmill.load_tokenizer(fitted)
    ids = {name: int(tokenizer.encode(name)[0]) for name in (COLON, ABSENT)}
    ids |= {token: token for token in ids.values()} | {"<|endoftext|>": EOS, EOS: EOS, "none": None}
    for named in ({}, {"tokenizer": fitted}):
        for delimiter, token in [*ids.items(), ("<nonsense>", "refused"), (70000, "refused")]:
            facts = opened(path, delimiter=delimiter, **named)
            assert facts is None or facts["delimiter"] == token, (delimiter, named)
            if facts and token in (EOS, ids[COLON]):
                assert facts["documents"] in (24, 25)  # the last colon has text after it
        for dtype in ("uint16", "uint32"):
            facts = opened(path, dtype=dtype, **named)
            assert facts["dtype"] == dtype if facts else dtype == "uint32"
    assert opened(path, tokenizer=fitted)["documents"] == 24
    assert opened(path, tokenizer=fitted, delimiter=EOS)["documents"] == 24
    facts = opened(path, tokenizer="gpt2")
    assert facts is None or facts["tokenizer"] == "gpt2"
    assert "no 'val' split" in refused(
        "shardmill", "show", path, "--split", "val", "--tokenizer", fitted
    )


# What each flag must have done to a job that took it.
RETOKENIZE = {
    "--src-delimiter :": lambda job: job.encoder.reader.delimiters.delimiter not in (None, EOS),
    "--src-delimiter ~": lambda job: False,
    "--src-delimiter none": lambda job: job.encoder.reader.delimiters.side == "none",
    "--src-delimiter none --src-delimiter-side after": lambda job: False,
    "--src-delimiter none --src-whole": lambda job: not job.encoder.reader.is_undivided,
    "--src-delimiter-side before": lambda job: job.encoder.reader.delimiters.side == "before",
    "--src-delimiter-side after": lambda job: job.encoder.reader.delimiters.side == "after",
    "--src-dtype uint32": lambda job: False,
    "--to raw": lambda job: job.writer.format == "raw",
    "--delimiter 5": lambda job: job.writer.vocabulary.delimiter == 5,
    "--shard-size 100": lambda job: job.limits.shard_size == 100,
}
CONVERT = {
    "--to raw --delimiter :": lambda job: job.writer.vocabulary.delimiter not in (None, EOS),
    "--to raw --delimiter ~": lambda job: False,
    "--to raw --dtype uint32": lambda job: False,
    "--to npy --shard-size 100": lambda job: job.limits.shard_size == 100,
    "--to litdata": lambda job: False,
    "--to jsonl --shard-size 100": lambda job: False,
    "--to jsonl --ray auto": lambda job: False,
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_flags_of_jobs(sources, fitted, tmp_path, kind):
    """Each stops where it would start its workers, which spares a hundred of them."""
    tries = [("retokenize", [fitted, "--from", fitted], *item) for item in RETOKENIZE.items()]
    tries += [("convert", ["--tokenizer", fitted], *item) for item in CONVERT.items()]
    taken = 0
    for command, arguments, flags, was_obeyed in tries:
        arguments = [sources[kind], tmp_path / "out", *arguments, *flags.split(), "--workers", 3]
        target = f"shardmill.ops.convert.{command}.run_job"
        with mock.patch(target, side_effect=SystemExit(0)) as run_job:
            ended = attempt("shardmill", command, *arguments, "--overwrite")
        if ended.status:
            assert re.search("--[a-z]|dtype", ended.err.splitlines()[-1]), (flags, ended.err)
        else:
            job, options = run_job.call_args.args
            assert was_obeyed(job), flags
            assert (options.workers, options.overwrite) == (3, True)
            taken += 1
    assert taken >= 2 and not list(tmp_path.iterdir())


def test_jsonl_says_that_it_needs_one_worker(sources, tmp_path):
    arguments = [sources["manifest"], tmp_path / "a.jsonl", "--to", "jsonl", "--workers", 4]
    assert "only one is used" in run("shardmill", "convert", *arguments).err


def test_of_two_delimiters_the_side_picks_its_own(tmp_path, fitted):
    write_bare(tmp_path / "a.bin", [128000, 791, 2606, 128001] * 20, "<u4")
    keywords = {"src_tokenizer": "llama", "src_delimiter_side": "after", "special_tokens": "drop"}
    data = shardmill.retokenize(tmp_path / "a.bin", tmp_path / "b.bin", fitted, **keywords)
    assert manifest(tmp_path / "b.bin.shardmill")["settings"]["src_delimiter"] == 128001
    assert len(data) == 20


def test_no_keyword_is_left_out_of_these_tests():
    """A new one goes into the tables above, or else here if no kind of source bears on it."""
    others = {"src", "dst", "path", "split", "tokenizer", "src_tokenizer", "no_source_check"}
    others |= {"special_tokens", "invalid_utf8", "workers", "overwrite", "engine"}
    others |= {"allow_lossy", "drop_mask", "verify"}
    tried = {
        name.replace("-", "_") for name in re.findall(r"--(\S+)", " ".join(RETOKENIZE | CONVERT))
    }
    for call in (shardmill.retokenize, convert, shardmill.open):
        assert set(inspect.signature(call).parameters) <= tried | others
