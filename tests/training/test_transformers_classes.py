"""Pretrained models that our GPT cannot hold, against transformers itself."""

import json

import pytest
import torch
import torch.nn.functional as F

import shardmill
from shardmill.errors import ShardmillError
from shardmill.model.decoder import Decoder
from tests.models import from_transformers, logits_of, save_with_transformers
from tests.references import prose as paragraphs
from tests.training.runs import column, rewind, train, train_on_ranks

ROWS = "--seq-len 32 --batch-size 4 --log-every 1 --device cpu"
KINDS = {
    "qwen3": {"head_dim": 16},
    "gemma3_text": {"head_dim": 16, "sliding_window": 4, "sliding_window_pattern": 2},
    "olmo2": {"eos_token_id": 256},
    "smollm3": {"pad_token_id": 0, "bos_token_id": 256, "eos_token_id": 256},
    "gpt_neox": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    save_with_transformers(folder := tmp_path_factory.mktemp("qwen3"), "qwen3", **KINDS["qwen3"])
    return folder


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def tune_resume_generate_export(base, shards, folder):
    out, reference = folder / "run", from_transformers(base)
    flags = f"--shards {shards} --init {base} --steps 4 --save-every 2 --keep-checkpoints 2"
    whole = train(out, f"{flags} --packing best-fit --val-tokens 64", ROWS)
    rewind(out, 2)
    assert column(train(out, "--val-tokens 64", ROWS)) == column(whole)

    with shardmill.Loader(shards, batch_size=4, seq_len=32, packing="best-fit") as loader:
        batch = next(loader)
    with torch.no_grad():
        first = F.cross_entropy(reference(batch.x).logits.flatten(0, 1), batch.y.flatten()).item()
    assert whole[1]["loss"] == pytest.approx(first, abs=1e-4)

    run = shardmill.Run(out)
    exported, tokens = from_transformers(run.export(folder / "export")), batch.x[0, :8].tolist()
    assert type(exported) is type(reference)
    close(logits_of(run.model, tokens), logits_of(exported, tokens))
    assert not torch.allclose(logits_of(exported, tokens), logits_of(reference, tokens), atol=1e-3)
    prompt = torch.tensor([[run.tokenizer.delimiter, *run.tokenizer.encode("The").tolist()]])
    theirs = exported.generate(prompt, max_new_tokens=6, do_sample=False)[0, 1:].tolist()
    assert run.generate("The", max_tokens=6, temperature=0) == run.tokenizer.decode(theirs)


def test_a_tiny_qwen3_is_tuned_resumed_and_exported(qwen3, code, tmp_path):
    tune_resume_generate_export(qwen3, code, tmp_path)


@pytest.mark.slow
def test_pythia_is_tuned_resumed_and_exported(tmp_path):
    name, text = "EleutherAI/pythia-70m", tmp_path / "text.jsonl"
    text.write_text("\n".join(json.dumps({"text": each}) for each in paragraphs(200)))
    shardmill.prepare(text, out=tmp_path / "shards", tokenizer=name, workers=1)
    tune_resume_generate_export(name, tmp_path / "shards", tmp_path)


@pytest.mark.filterwarnings("ignore:Cannot enable progress bars")
def test_an_export_shows_no_progress_bar(qwen3, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)  # conftest turns it off
    shardmill.Run(qwen3).export(tmp_path / "out")
    assert "%|" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", KINDS)
def test_each_class_decodes_a_padded_batch_and_exports_as_it_came(kind, tmp_path):
    save_with_transformers(tmp_path / "in", kind, **KINDS[kind])
    run, reference = shardmill.Run(tmp_path / "in"), from_transformers(tmp_path / "in")
    texts = [[256, 5, 9, 9, 4, 3], [256], [7, 8]]
    decoder = Decoder(run.model, texts, 64)
    for step in range(4):
        close(decoder.logits(), torch.stack([logits_of(reference, text)[-1] for text in texts]))
        decoder.append([20 + step] * len(texts))
        texts = [[*text, 20 + step] for text in texts]
        if step == 1:
            decoder.keep([0, 2])
            del texts[1]
    exported = from_transformers(run.export(tmp_path / "out"))
    close(logits_of(exported, texts[0]), logits_of(reference, texts[0]))


@pytest.mark.slow
def test_fsdp_with_recomputation_and_samples_matches_one_process(qwen3, code, tmp_path):
    flags = f"--shards {code} --init {qwen3} --steps 3 --document-mask --sample-prompt a b"
    more = "--parallel fsdp --activation-checkpointing"
    two, one = (
        train_on_ranks(tmp_path / "2", f"{flags} {more}", 2, ROWS),
        train(tmp_path / "1", flags, ROWS),
    )
    assert column(two) == pytest.approx(column(one), abs=1e-4)
    assert two[-1]["samples"] == one[-1]["samples"]
    close(*(logits_of(shardmill.Run(tmp_path / name).model, [1, 2]) for name in "12"))


def test_flags_of_our_gpt_are_refused(qwen3, code, tmp_path):
    with pytest.raises(ShardmillError, match="--dropout is for our GPT, and this is a Qwen3For"):
        train(tmp_path, f"--shards {code} --init {qwen3} --dropout 0.1", ROWS)
