"""What a run is fed, and what it is scored on."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import shardmill
from benchmarks.shards import write_shard
from shardmill.errors import ShardmillError
from shardmill.runs.history import RunHistory
from shardmill.training.checkpoint.reading import open_checkpoint
from tests.commands import finish, run, start, write_jsonl
from tests.datasets import byte_tokenizer, make_dataset
from tests.hub import hub_server
from tests.training.runs import arguments, column, load_run, main_of, rewind, train


def traced(run, step, capsys):
    capsys.readouterr()
    main_of("trace", [str(run), "--step", str(step), "--json"])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@torch.no_grad()
def token_losses(model, x, y):
    return F.cross_entropy(model(x).transpose(1, 2), y, reduction="none")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, code):
    """A model whose losses differ much from token to token."""
    run = tmp_path_factory.mktemp("trained")
    train(run, f"--shards {code} --steps 30")
    return run


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """Few targets, spread unevenly: most rows have none."""
    random = np.random.default_rng(0)
    documents = random.integers(97, 123, (300, 31)).tolist()
    masks = [[int(n % 9 == 0 and at > n % 30) for at in range(31)] for n in range(300)]
    val = random.integers(97, 123, (9, 31)).tolist()
    return make_dataset(tmp_path_factory.mktemp("masked"), documents, val, masks=masks)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """The flags of a run on two files of text."""
    folder = tmp_path_factory.mktemp("text")
    byte_tokenizer().save(folder / "tokenizer")
    for name in ("sums", "products"):
        rows = [json.dumps({"text": f"{name} of {n}: {n + n}, {n * n}."}) for n in range(500)]
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    sources = f"{folder}/sums.jsonl:3 {folder}/products.jsonl:1"
    return f"--text {sources} --tokenizer {folder}/tokenizer --val-fraction 0.1"


@pytest.mark.parametrize("flags", ["", "--model tiny --optimizer sophia --hessian-every 2"])
def test_accumulation_equals_one_big_batch(tmp_path, masked, flags):
    flags = f"--shards {masked} --steps 6 --batch-size 16 {flags}"
    whole = train(tmp_path / "whole", flags)
    parts = train(tmp_path / "parts", f"{flags} --micro-batch-size 3")
    for name in ("loss", "grad_norm", "val_loss"):
        found, expected = (np.array(column(each, name), float) for each in (parts, whole))
        np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.slow
def test_random_tokens_cannot_be_predicted(tmp_path):
    tokens = np.random.default_rng(0).integers(64, size=30_000, dtype=np.uint16)
    write_shard(tmp_path / "noise.bin", tokens)
    flags = "--vocab-size 64 --steps 80 --val-every 20 --val-fraction 0.3 --val-tokens 8192"
    entries = train(tmp_path / "run", f"--shards {tmp_path / 'noise.bin'} {flags}")
    assert min(column(entries, "val_loss")) >= math.log(64)


def test_data_with_no_val_split_gives_up_its_tail(tmp_path, capsys):
    data = make_dataset(tmp_path / "data", [[1] * 99] * 9 + [[2] * 99])
    entries = train(tmp_path / "run", f"--shards {data} --epochs 5 --val-fraction 0.1")
    assert "no val split: holding out its last 100 tokens" in capsys.readouterr().err
    assert entries[-1]["loss"] < 2 < math.log(257) < entries[-1]["val_loss"]


def test_validation_loss_and_bits_per_byte(tmp_path, trained):
    data = make_dataset(tmp_path / "data", [[1] * 999], [list(b"def main(self):\n")] * 8)
    _, entry = train(tmp_path / "run", f"--shards {data} --init {trained} --steps 1")
    tokens, model = torch.tensor([[256, *b"def main(self):\n"] * 8]), load_run(tmp_path / "run")[0]
    x, y = tokens[:, :-1], tokens[:, 1:]
    rows = zip(x.split(32, dim=1), y.split(32, dim=1), strict=True)
    losses = torch.cat([token_losses(model, *row) for row in rows], dim=1)
    assert entry["val_loss"] == pytest.approx(losses.mean().item(), rel=1e-5)
    assert entry["val_bpb"] == pytest.approx(losses[y != 256].mean().item() / math.log(2), rel=1e-5)


def test_each_source_has_its_own_loss(tmp_path, trained, code, prose):
    _, entry = train(tmp_path, f"--shards {code}:3 {prose}:1 --init {trained} --steps 1")
    batch = next(shardmill.Loader({code: 3, prose: 1}, seq_len=32, batch_size=8))
    losses = token_losses(load_run(trained)[0], batch.x, batch.y)
    expected = [losses[batch.source == number].mean().item() for number in (0, 1)]
    assert entry["source_loss"] == pytest.approx({"code": expected[0], "prose": expected[1]})
    held_out = entry["source_val_loss"]
    assert entry["val_loss"] == pytest.approx(0.75 * held_out["code"] + 0.25 * held_out["prose"])


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_with_the_document_mask_each_document_is_scored_alone(tmp_path, trained, packing):
    documents = [list(b"self.value = %d" % n**3)[n % 9 :] for n in range(99)]
    data = make_dataset(tmp_path / "data", documents, [list(b"self.other = 0")] * 9)
    flags = f"--init {trained} --steps 1 --packing {packing} --document-mask"
    _, entry = train(tmp_path / "run", f"--shards {data} {flags}")
    batch = next(shardmill.Loader(data, seq_len=32, batch_size=8, packing=packing))
    model, losses = load_run(trained)[0], []
    for x, y, document in zip(batch.x, batch.y, batch.document, strict=True):
        for own in (document == number for number in set(document.tolist()) - {-1}):
            losses += token_losses(model, x[None, own], y[None, own])[0].tolist()
    assert entry["targets"] == len(losses)
    assert entry["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_step_with_no_target_changes_nothing(tmp_path, masked):
    flags = "--batch-size 1 --steps 12 --save-every 1 --keep-checkpoints 99"
    entries = train(tmp_path, f"--shards {masked} {flags}")
    assert [loss is None for loss in column(entries)] == [not n for n in column(entries, "targets")]
    weights = [path.read_bytes() for path in sorted(tmp_path.glob("checkpoints/*/model.*"))]
    moved = [before != after for before, after in itertools.pairwise(weights)]
    assert moved == [entry["targets"] > 0 for entry in entries[1:]]
    assert len(set(moved)) == 2


@pytest.mark.slow
def test_fine_tuning_on_chat_learns_the_assistants_turns_only(tmp_path, trained):
    from shardmill.tokenizer.chat import ChatEncoder

    messages = [{"role": "user", "content": "QZQZQZ"}, {"role": "assistant", "content": "KJKJKJ"}]
    (tmp_path / "chat.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * 200)
    source = (
        f"{tmp_path / 'chat.jsonl'} --chat --tokenizer {trained / 'tokenizer'} --val-fraction 0"
    )
    run("prep", *source.split(), "--out", tmp_path / "chat", "--workers", 1)
    flags = f"--init {trained} --steps 40 --lr 0.01 --seq-len 128 --packing best-fit --batch-size 2"
    entries = train(tmp_path / "run", f"--shards {tmp_path / 'chat'} {flags}")

    model, tokenizer = load_run(tmp_path / "run")
    assert entries[0]["targets"] == 2 * len(f"KJKJKJ{ChatEncoder(tokenizer).end_of_turn_text}")
    tokens = torch.tensor(shardmill.open(tmp_path / "chat")[1].tolist())[None]
    losses, y = token_losses(model, tokens[:, :-1], tokens[:, 1:]), tokens[:, 1:]
    assert losses[y == ord("J")].max() < 0.5
    assert losses[y == ord("Z")].min() > math.log(257)


def test_other_vocabularies_are_refused_with_a_pointer_to_retokenize(tmp_path, code, trained):
    other = make_dataset(tmp_path / "other", [[1] * 999], tokenizer=byte_tokenizer(300))
    for flags in (f"--shards {other} --init {trained}", f"--shards {other} {code} --dry-run"):
        with pytest.raises(ShardmillError, match="shardmill retokenize"):
            train(tmp_path / "run", flags)
    assert not (tmp_path / "run").exists()


def test_fine_tuning_on_shorter_rows_keeps_the_reach_of_the_weights(tmp_path, code, trained):
    train(tmp_path, f"--shards {code} --init {trained} --steps 1 --seq-len 8")
    assert open_checkpoint(tmp_path).state.max_seq_len == 32


def test_ids_above_65535_train_and_ids_beyond_the_model_are_named(tmp_path):
    write_shard(tmp_path / "wide.bin", np.arange(66_000, 70_000, dtype=np.uint32))
    flags = f"--shards {tmp_path / 'wide.bin'} --steps 1"
    [entry] = train(tmp_path / "fits", f"{flags} --vocab-size 70000")
    assert entry["loss"] == pytest.approx(math.log(70_000))
    with pytest.raises(ShardmillError, match="beyond the model's vocabulary of 66,000"):
        train(tmp_path / "small", f"{flags} --vocab-size 66000")


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_text_trains_validates_and_resumes(tmp_path, text, packing):
    flags = f"{text} --packing {packing} --steps 20 --val-every 10 --keep-checkpoints 9"
    unbroken = train(tmp_path, flags)
    assert unbroken[19]["val_loss"] < unbroken[9]["val_loss"]
    assert unbroken[-1]["source_val_loss"].keys() == {"sums.jsonl", "products.jsonl"}
    rewind(tmp_path, 10)
    assert column(train(tmp_path, flags)) == column(unbroken)


@pytest.mark.slow
def test_a_hub_config_that_is_a_number_is_not_taken_for_a_weight(tmp_path, code):
    configs = "".join(
        f"- {{config_name: '{n}', data_files: {n}.jsonl}}\n" for n in ("default", 2023)
    )
    for name, word in (("default", "old "), ("2023", "new ")):
        write_jsonl(tmp_path / f"repo/{name}.jsonl", [f"{word * 9}{n}" for n in range(99)])
    (tmp_path / "repo/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    flags = f"--text hf:us/web:2023 hf:us/web:0 --tokenizer {code} --steps 1"
    with hub_server("us/web", tmp_path / "repo") as hub:
        env = hub.env | {"HF_HOME": str(tmp_path / "home")}
        ended = finish(start("train", *arguments(tmp_path / "run", flags), env=env))
    assert ended.status == 0, ended.err
    assert open_checkpoint(tmp_path / "run").state.settings.text == (
        ("hf:us/web:2023", 1.0),
        ("hf:us/web", 0.0),
    )


def test_text_in_another_encoding_trains_as_its_utf8_does(tmp_path, code):
    for name in ("utf-8", "cp1252"):
        (tmp_path / f"{name}.txt").write_text("café crème " * 99, name)
    flags = f"--tokenizer {code} --steps 1 --text {tmp_path}"
    expected = train(tmp_path / "a", f"{flags}/utf-8.txt")
    assert column(train(tmp_path / "b", f"{flags}/cp1252.txt --encoding cp1252")) == column(
        expected
    )


def test_a_table_is_read_as_its_flags_say(tmp_path, code, capsys):
    (path := tmp_path / "a.tsv").write_text("id\ttitle\nid\ttext\n" + '1\t"said"\n' * 99)
    flags = f"--text {path} --tokenizer {code} --header 2 --quoting none --steps 1"
    train(tmp_path / "run", flags)
    assert '<|endoftext|>"said"' in {each["text"] for each in traced(tmp_path / "run", 1, capsys)}


def test_text_takes_the_tokenizer_of_init_and_says_if_nothing_is_held_out(
    tmp_path, trained, capsys
):
    (tmp_path / "one.txt").write_text("def main(self):\n    return self\n" * 20)
    [entry] = train(tmp_path / "run", f"--text {tmp_path / 'one.txt'} --init {trained} --steps 1")
    assert entry["loss"] < math.log(257) - 1
    assert "one.txt gets no validation loss, since it is too small" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["shards", "text"])
def test_trace_gives_the_tokens_that_each_step_saw(tmp_path, code, prose, text, capsys, kind):
    source = text if kind == "text" else f"--shards {code} {prose} --packing best-fit"
    seen = []

    def watch(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.training:
            seen.append(inputs[0].flatten().tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        train(tmp_path, f"{source} --steps 4 --save-every 3")
        train(tmp_path, "--steps 7 --batch-size 3")
    assert len(seen) == 7
    for step, tokens in enumerate(seen, 1):
        found = [token for piece in traced(tmp_path, step, capsys) for token in piece["tokens"]]
        assert found == [token for token in tokens if token]  # 0 is padding


def test_trace_names_each_document_and_its_origin(trained, code, capsys):
    data = shardmill.open(code)
    pieces = traced(trained, 17, capsys)
    for piece in pieces:
        assert piece["text"].removeprefix("<|endoftext|>") in data.text(piece["document"])
        assert (piece["source"], piece["origin"]) == ("code", data.origin(piece["document"]))
    main_of("trace", [str(trained), "--step", "17"])
    assert f"--- row 0: code, document {pieces[0]['document']} " in capsys.readouterr().out
    with pytest.raises(ShardmillError, match="has 30 steps"):
        main_of("trace", [str(trained), "--step", "31"])


def test_a_mix_keeps_the_template_of_its_chat_data(tmp_path, code):
    tokenizer = byte_tokenizer().with_chat_template("{{ messages }}")
    chat = make_dataset(
        tmp_path / "chat", [[1] * 99] * 9, tokenizer=tokenizer, masks=[[1] * 99] * 9
    )
    train(tmp_path / "run", f"--shards {code} {chat} --steps 1")
    assert load_run(tmp_path / "run")[1].chat_template == "{{ messages }}"


def test_a_test_file_is_trained_on_only_with_ignore_splits(tmp_path, code):
    for name, letter in (("train", "a"), ("test", "z")):
        write_jsonl(tmp_path / f"text/{name}.jsonl", [f"{letter * 9}{n}" for n in range(99)])
    flags, out = f"--text {tmp_path}/text --tokenizer {code} --val-fraction 0.2", tmp_path / "run"
    train(out, f"{flags} --steps 1")
    assert open_checkpoint(out).state.settings.ignore_splits is None
    train(out, f"{flags} --steps 2 --ignore-splits")
    assert [ord("z") in RunHistory(out).replay(step)[1][0].x for step in (1, 2)] == [False, True]
    with pytest.raises(ShardmillError, match="--ignore-splits is for --text"):
        train(tmp_path / "other", f"--shards {code} --steps 1 --ignore-splits")
