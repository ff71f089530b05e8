"""A model that the trainer really made, put to every use."""

import json

import pytest
from transformers import AutoTokenizer

import shardmill
from shardmill.errors import ShardmillError
from shardmill.tokenizer.chat import ChatEncoder
from tests.commands import refused, run
from tests.datasets import byte_tokenizer, make_dataset
from tests.models import from_transformers
from tests.training.runs import main as train

pytestmark = pytest.mark.slow

REPLIES = {"ping": "pöng.", "tick": "tock 🙂"}
ROWS = ["--seq-len=96", "--batch-size=8", "--keep-val-copies"]  # there are only two conversations


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    conversations = [
        json.dumps([{"role": "user", "content": ask}, {"role": "assistant", "content": reply}])
        for ask, reply in REPLIES.items()
    ]
    batch, _ = ChatEncoder(byte_tokenizer()).encode(conversations * 20)
    spans = [slice(batch.offsets[n] + 1, batch.offsets[n + 1]) for n in range(len(batch))]
    documents, masks = ([part[span] for span in spans] for part in (batch.tokens, batch.mask))
    make_dataset(folder / "shards", documents, masks=masks)
    shape = ["--layers=2", "--width=64", "--heads=2", "--steps=80"]
    train([f"--shards={folder}/shards", f"--out={folder}/run", *shape, *ROWS])
    return folder


def test_it_replies_and_stops_at_the_end_of_its_turn(folder):
    prompts = [f"--prompt={ask}" for ask in REPLIES]
    ended = run("generate", f"{folder}/run", *prompts, "--temperature=0")
    assert ended.out == "pöng.\n---\ntock 🙂\n"


def test_raw_text_takes_a_flag_and_a_reply_takes_a_prompt(folder):
    raw = "<|im_start|>user\nping<|im_end|>\n<|im_start|>assistant\n"
    trained = shardmill.Run(folder / "run")
    assert trained.generate(raw, chat=False, temperature=0, max_tokens=6) == raw + "pöng."
    assert "--prompt to reply to, or --no-chat" in refused("generate", folder / "run")
    with pytest.raises(ShardmillError, match="prompt to reply to, or chat=False"):
        trained.generate()
    run("generate", folder / "run", "--no-chat", "--max-tokens", 1)


def test_a_conversation_that_would_lose_its_start_is_refused(folder):
    said = refused("generate", folder / "run", "--system", "Be brief. " * 3, "--prompt", "ping")
    assert said.endswith("the model reads 96: shorten it, or raise --seq-len")
    assert refused("generate", folder / "run", "--prompt", "a" * 300).endswith("96: shorten it")


@pytest.mark.parametrize(
    ("flags", "packing"),
    [([], "best-fit"), (["--packing=concat"], "concat")],
)
def test_conversations_are_kept_whole_where_they_can_be(folder, capsys, flags, packing):
    train([f"--shards={folder}/shards", "--dry-run", *ROWS, *flags])
    assert packing in capsys.readouterr().out


def test_the_template_can_be_left_out_of_its_export(folder):
    run("export", f"{folder}/run", f"{folder}/plain", "--no-chat")
    assert AutoTokenizer.from_pretrained(folder / "plain").chat_template is None
    assert shardmill.Run(folder / "plain").generate("ping", max_tokens=1).startswith("ping")


def test_it_scores_well_on_what_it_learned(folder):
    ended = run("evaluate", f"{folder}/run", f"--shards={folder}/shards", "--json")
    assert json.loads(ended.out)["loss"] < 0.05


def test_tuning_on_shorter_rows_does_not_shorten_its_reach(folder):
    shorter = [f"--init={folder}/run", f"--out={folder}/shorter", "--steps=1", "--seq-len=64"]
    train([f"--shards={folder}/shards", *shorter, "--batch-size=2", "--keep-val-copies"])
    ended = run(
        "generate", f"{folder}/shorter", "--no-chat", "--prompt", "a" * 100, "--max-tokens=1"
    )
    assert "the model reads 96 tokens" in ended.err


def test_its_export_replies_in_transformers_and_trains_on(folder):
    run("export", f"{folder}/run", f"{folder}/out")
    tokenizer = AutoTokenizer.from_pretrained(folder / "out")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "ping"}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = from_transformers(folder / "out").generate(**inputs, max_new_tokens=16)
    assert tokenizer.decode(tokens[0]).endswith("assistant\npöng.<|im_end|>")
    assert shardmill.Run(folder / "out").generate("ping", temperature=0) == "pöng."

    again = [f"--init={folder}/out", f"--out={folder}/again", "--steps=1"]
    train([f"--shards={folder}/shards", *again, *ROWS])
    assert json.loads((folder / "again/metrics.jsonl").read_text().splitlines()[-1])["loss"] < 0.05
