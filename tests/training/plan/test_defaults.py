"""What a run does where the user says nothing."""

import gzip
import json
import random
import re
import tomllib
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import shardmill
from shardmill.errors import ShardmillError
from shardmill.model.config import PRESETS
from shardmill.model.device import Device
from shardmill.model.objective import Objective
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import LossConfig
from shardmill.training.distributed import Ranks
from shardmill.training.plan.length import RunLength
from shardmill.training.plan.model import choose_model
from shardmill.training.plan.start import StartingModel
from tests.commands import refused, run, write_jsonl, write_llmc
from tests.datasets import byte_tokenizer, make_dataset
from tests.training.runs import column, metrics, train

TINY = "--layers 1 --width 8 --heads 1 --device cpu --peak-tflops 1 --log-every 1"
ROWS = f"{TINY} --seq-len 16 --batch-size 8"


def documents(count, seed=0, length=31):
    rng = random.Random(seed)
    return [rng.choices(range(97, 123), k=length) for _ in range(count)]


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sized")
    big = make_dataset(folder / "big", documents(190), documents(4, 1), shard_size=10**5)
    return big, make_dataset(folder / "small", documents(10, 2), documents(4, 3))


def plan_of(*flags):
    return run("train", "--dry-run", *" ".join(map(str, flags)).split()).out


def epochs_in(plan):
    return [float(number) for number in re.findall(r"([\d.]+) epochs", plan)]


def settings_of(out):
    tables = tomllib.loads((out / "settings.toml").read_text())
    return {name: value for table in tables.values() for name, value in table.items()}


def shares_of(out):
    weights = [float(spec.rpartition(":")[2]) for spec in settings_of(out)["shards"]]
    return [weight / sum(weights) for weight in weights]


def test_with_no_weights_each_source_is_read_once_in_an_epoch(tmp_path, sized):
    train(tmp_path, f"--shards {sized[0]} {sized[1]} --epochs 1", ROWS)
    (state,) = tmp_path.glob("checkpoints/step-000050/state.json")
    served = [source["served"] for source in json.loads(state.read_text())["loader"]["sources"]]
    assert served == pytest.approx([190 * 32, 10 * 32], abs=16)


def test_some_weights_and_not_others_are_refused_unless_they_are_zero(sized):
    assert "big has no weight" in refused("train", "--shards", sized[0], f"{sized[1]}:2")
    assert epochs_in(plan_of("--shards", sized[0], f"{sized[1]}:0 --epochs 1", ROWS))[1] == 0


def test_sources_named_again_with_no_weights_keep_theirs(tmp_path, sized):
    big, small = sized
    train(tmp_path, f"--shards {big}:1 {small}:3 --steps 1", ROWS)
    train(tmp_path, f"--shards {small} {big} --steps 2", ROWS)
    assert shares_of(tmp_path) == [0.75, 0.25]


@pytest.mark.parametrize(
    "mix", ["{0} {1}", "{0}:1 {1}:1", "{0}:1 {1}:0 --mix-schedule 50%..90%:1,9", "{1}"]
)
def test_a_default_length_repeats_no_source_over_four_times(sized, mix):
    most = max(epochs_in(plan_of("--shards", mix.format(*sized), TINY, "--seq-len 16")))
    assert 3.5 < most <= 4


def test_streamed_text_has_shares_and_a_length_by_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.training.data.text_sample._SAMPLE_BYTES", 1 << 16)
    byte_tokenizer().save(tmp_path / "bytes")
    texts = [bytes(each).decode() for each in documents(3300, length=99)]
    write_jsonl(tmp_path / "big.jsonl", texts[:3000])  # more than the sample
    plain = write_jsonl(tmp_path / "plain.jsonl", texts[3000:])
    (tmp_path / "small.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    sources = f"--text {tmp_path}/big.jsonl {tmp_path}/small.jsonl.gz --tokenizer {tmp_path}/bytes"
    plan = plan_of(sources, TINY)
    assert float(re.search(r"([\d.]+)% of the mix", plan)[1]) == pytest.approx(100 / 1.1, abs=0.5)
    steps, rows = map(int, re.search(r"steps +(\d+) of (\d+) x 256", plan).groups())
    assert 3.8 < steps * rows * 256 / (3300 * 100) <= 4


def test_the_sample_of_text_is_not_just_its_head(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.training.data.text_sample._SAMPLE_BYTES", 1 << 15)
    byte_tokenizer().save(tmp_path / "bytes")
    with (tmp_path / "chat.jsonl").open("w") as file:
        for n in range(1000):
            reply, split = "a" * (400 if n > 700 else 40), "test" if n < 400 else "train"
            print(json.dumps({"prompt": f"{n}?", "completion": reply, "split": split}), file=file)
    flags = f"--text {tmp_path}/chat.jsonl --chat --tokenizer {tmp_path}/bytes {TINY}"
    plan = plan_of(flags)
    assert " x 512 " in plan and 100 < float(re.search(r"about ([\d.]+)K tokens", plan)[1]) < 250
    assert "(estimated from a sample)" in plan_of(flags, "--seq-len 128")


@pytest.mark.parametrize("other", ["ours", "llm.c's", "unfinished"])
def test_a_folder_of_several_datasets_is_refused_with_their_names(tmp_path, other):
    make_dataset(tmp_path / "real", documents(20))
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("prep more")
    assert "real: " in plan_of("--shards", tmp_path, ROWS)
    if other == "llm.c's":
        write_llmc(tmp_path / "trial/web_train_000001.bin", [50256, 1, 2] * 100)
    elif other == "ours":
        make_dataset(tmp_path / "trial", documents(5))
    else:
        (tmp_path / "trial/.shardmill").mkdir(parents=True)
        (tmp_path / "trial/.shardmill/job.json").write_text("{}")
    message = refused("train", "--shards", tmp_path)
    assert f"{tmp_path}/real, {tmp_path}/trial" in message


def test_a_doubtful_delimiter_stops_a_run_that_goes_by_documents(tmp_path):
    write_llmc(tmp_path / "data/train.bin", [n % 100 for n in range(4000)])
    flags = f"--shards {tmp_path}/data --vocab-size 257 {ROWS}"
    for rows in ("--document-mask", "--packing best-fit"):
        words = f"{flags} --delimiter 256 {rows} --dry-run".split()
        assert "does not seem to hold 256" in refused("train", *words)
        assert epochs_in(plan_of(flags, rows, "--delimiter none"))


def chats(folder, count, length, prompt=20):
    """Each opens with a prompt of tokens below 100, and only a reply has higher ones."""
    rng = random.Random(0)
    lengths = [rng.randint(length * 3 // 4, length) for _ in range(count - 1)] + [length]
    made = [
        [n % 100] * prompt + [100 + n % 100] * (size - prompt) for n, size in enumerate(lengths)
    ]
    masks = [[token >= 100 for token in each] for each in made]
    return make_dataset(folder, made, made[:2], masks=masks, shard_size=10**6), made


@pytest.fixture
def trained_rows(monkeypatch):
    """The tensors of each training pass."""
    passes, real = [], Objective.forward

    def spy(self, x, y, positions=None, draws=None, candidates=None):
        if self.training:
            passes.append((x, y, positions))
        return real(self, x, y, positions, draws, candidates)

    monkeypatch.setattr(Objective, "forward", spy)
    return passes


@pytest.mark.parametrize("length", [60, 430])
def test_each_reply_is_trained_with_its_own_prompt_alone(tmp_path, trained_rows, length):
    data, made = chats(tmp_path / "data", 24, length)
    flags = f"--shards {data} --epochs 1 --batch-size 1 --keep-val-copies"
    entries = train(tmp_path / "run", flags, TINY)
    assert sum(column(entries, "targets")) == sum(len(each) - 20 for each in made)
    for x, y, positions in trained_rows:
        for at in (y[0] >= 100).nonzero()[:, 0].tolist():
            visible = x[0, at - positions[0, at] : at + 1]
            assert visible[:21].tolist() == [256] + [y[0, at] - 100] * 20


def test_what_the_context_cuts_off_is_counted(tmp_path):
    data, made = chats(tmp_path / "data", 8, 200)
    plan = plan_of("--shards", data, TINY, "--context 128")
    lost, replies = (sum(len(each) - kept for each in made) for kept in (128, 20))
    assert f"cut 8 of 8 conversations, which leaves out {lost} of {replies:,} reply tokens" in plan
    assert "no reply" in refused("train", "--shards", data, "--context", 16, "--dry-run")
    assert "--packing concat" in refused("train", "--shards", data, "--curriculum", "lfr")


def test_a_model_that_cannot_mask_gets_one_conversation_in_a_row(tmp_path, trained_rows):
    data, _ = chats(tmp_path / "data", 8, 28)
    model = nn.Sequential(nn.Embedding(257, 8), nn.Linear(8, 257))
    shardmill.train(data, model=model, out=tmp_path / "run", steps=2, batch_size=4, peak_tflops=1)
    assert [(x == 256).sum(dim=1).tolist() for x, _, _ in trained_rows] == [[1] * 4] * 2


def chosen_on_gpus(data_tokens, world_size, **given):
    """Return the shape and the sizes, which depend on nothing that needs the GPUs themselves."""
    ranks, given = Ranks(Device(torch.device("cuda"), "bf16"), 0, world_size), Settings(**given)
    data = SimpleNamespace(
        sizes=[data_tokens], epoch_tokens=data_tokens, has_mask=False, tokenizer=None
    )
    start = StartingModel(module=None, init=None, checkpoint=None)
    _, shape, rows, costs = choose_model(given, start, data, ranks.device)
    length = RunLength(
        known=given,
        seq_len=rows.seq_len,
        costs=costs,
        loss=LossConfig(sampled_softmax=False),
        ranks=ranks,
        corpus=data,
        weights=[1],
    )
    batch_size = length.batch_size()
    steps, _ = length.steps(batch_size, None)
    return shape, SimpleNamespace(seq_len=rows.seq_len, batch_size=batch_size, steps=steps)


@pytest.mark.parametrize("model", ["speedrun", "speedrun-plus"])
def test_the_default_length_on_a_gpu_leaves_out_the_tables(model):
    _, settings = chosen_on_gpus(10**12, 1, model=model)
    assert (settings.batch_size, settings.steps) == (512, int(20 * 12 * 12 * 768**2 / 2**19))


@pytest.mark.parametrize("tokens", [50_000_000, 130_000_000])
def test_the_default_batch_keeps_eight_gpus_busy_and_is_that_of_one(tokens):
    (_, one), (_, eight) = chosen_on_gpus(tokens, 1), chosen_on_gpus(tokens, 8)
    assert one == eight and eight.batch_size >= 8 * 16 and eight.steps >= 250


def test_depth_24_is_nanochats_run_and_depth_12_has_the_default_shape():
    config, settings = chosen_on_gpus(10**10, 8, depth=24)
    assert (config.layers, config.width, config.head_dim) == (24, 1536, 128)
    assert (settings.seq_len, settings.batch_size) == (2048, 512)
    assert settings.steps * 2**20 == pytest.approx(5.8e9, rel=0.01)
    assert chosen_on_gpus(10**10, 1, depth=12)[0] == PRESETS["speedrun"]


def test_depth_trains_resumes_and_goes_only_with_the_default_model(tmp_path, sized):
    flags = f"--shards {sized[0]} --depth 1 --batch-size 1 --peak-tflops 1 --device cpu"
    train(tmp_path, f"{flags} --steps 1", "")
    train(tmp_path, "--steps 2", "")
    config = shardmill.Run(tmp_path).model.config
    assert (config.layers, config.width, config.heads, len(metrics(tmp_path))) == (1, 128, 1, 2)
    for other in ["--model gpt2", f"--init {tmp_path}"]:
        with pytest.raises(ShardmillError, match="--depth sizes speedrun"):
            train(tmp_path / "other", f"{flags} {other}", "")
