"""`tune-mix`, with real trials."""

import json
import shlex

import pytest

import shardmill
from shardmill.errors import ShardmillError
from tests.commands import run, write_jsonl
from tests.studies.helpers import FLAGS, TINY, paragraphs, text_dataset, trained_at

pytestmark = pytest.mark.usefixtures("inline_studies")


@pytest.mark.slow
def test_it_raises_the_source_like_the_held_out_set_up_to_its_cap(data, tmp_path):
    code, out = paragraphs("code"), tmp_path / "mix"
    sources = [data / "prose", text_dataset(tmp_path / "code", code[:12])]
    held = write_jsonl(tmp_path / "code.jsonl", code[200:210])
    flags = [*FLAGS[:8], "--batch-size", 16, "--steps", 12, *FLAGS[12:], "--trials", 5]
    command = ["tune-mix", *sources, "--val-set", held, "--out", out, *flags, "--max-epochs", 2]
    command += ["--target-tokens", 20_000]
    mix = json.loads(run("shardmill", *command, "--json").out)
    small = mix["sources"][str(sources[1])]
    size = shardmill.open(sources[1]).num_tokens
    assert small["proposed"] > 3 * small["natural"] and 1.9 < small["epochs"] <= 2
    assert all(trial["weights"][1] * 20_000 <= 2 * size for trial in mix["trials"])
    assert mix["prediction"]["code"]["spearman"] > 0.5
    assert mix["check"]["arms"]["proposed"]["code"]["verdict"] == "better"
    assert mix["check"]["seeds"] == [1, 2, 3] and len(trained_at(out)) == 5 + 2 * 3

    # The last line is what train takes, and gives the run that was checked.
    before, printed = trained_at(out), run("shardmill", *command).out
    assert trained_at(out) == before
    words = [*shlex.split(printed.splitlines()[-1]), "--seed", 1, "--val-set", held, *flags[:-2]]
    run("train", *words, "--out", tmp_path / "run")
    found = shardmill.Run(tmp_path / "run").metrics[-1]["val_set_bpb"]["code"]
    assert found == pytest.approx(mix["check"]["arms"]["proposed"]["code"]["bpb"][0], abs=1e-5)


@pytest.mark.parametrize(
    ("sources", "settings", "message"),
    [
        (["prose"], {}, "two datasets or more"),
        (["prose", "prose"], {}, "each once"),
        (["prose:1", "code:1"], {}, "chooses the weights itself"),
        (["prose", "code"], {"trials": 3}, "give 4 or more"),
        (["prose", "code"], {"target_tokens": "1B"}, "no weights to choose: lower target_tokens"),
    ],
)
def test_mistakes_are_named(data, tmp_path, sources, settings, message):
    paths, sets = [f"{data}/{name}" for name in sources], data / "held.jsonl"
    with pytest.raises(ShardmillError, match=message):
        shardmill.tune_mix(paths, val_set=sets, out=tmp_path / "mix", **TINY, **settings)


def test_a_dry_run_counts_the_trials_and_the_check(data, tmp_path):
    sources, sets = [data / "prose", data / "code", data / "little"], data / "held.jsonl"
    mix = shardmill.tune_mix(sources, val_set=sets, out=tmp_path / "mix", dry_run=True, **TINY)
    assert mix.check.cost["runs"] == 15 + 2 * 3 and not (tmp_path / "mix").exists()
