"""`--init` with shards of another vocabulary."""

import pytest
import tokenizers
import torch

import shardmill
from shardmill.errors import ShardmillError
from shardmill.model.weights import unique_state
from tests.commands import run, write_jsonl
from tests.datasets import make_dataset
from tests.models import from_transformers, logits_of, make_run, save_with_transformers, small_model
from tests.references import prose
from tests.training.runs import column, rewind, train

ROWS = "--seq-len 32 --batch-size 4 --log-every 1 --device cpu"
UNTRAINED = "--steps 1 --lr 1e-30"


def dataset(folder, tokenizer, documents=60):
    tokenizer = shardmill.load_tokenizer(tokenizer)
    ids = [tokenizer.encode(text).tolist() for text in prose(documents, seed=3)]
    return make_dataset(folder, ids[10:], ids[:10], tokenizer=tokenizer, shard_size=10**6)


@pytest.fixture(scope="module")
def superwords(tmp_path_factory):
    folder = tmp_path_factory.mktemp("superwords")
    flags = ["--vocab-size", 500, "--superword-from", 350, "--out", folder / "tok.json"]
    run("shardmill", "fit-tokenizer", write_jsonl(folder / "text.jsonl", prose(100, 5)), *flags)
    return dataset(folder / "data", folder / "tok.json")


@pytest.mark.parametrize("preset", ["tiny", "speedrun-plus-tiny"])
def test_shared_tokens_keep_their_rows_and_others_start_from_their_spelling(
    tmp_path, fitted, superwords, preset
):
    old = small_model(preset, vocab_size=400, context=400)  # a table of positions is no vocabulary
    base = make_run(tmp_path / "base", old, shardmill.load_tokenizer(fitted))
    train(
        tmp_path / "run", f"--shards {superwords} --init {base} --new-vocabulary {UNTRAINED}", ROWS
    )
    moved = shardmill.Run(tmp_path / "run")

    theirs = tokenizers.Tokenizer.from_file(fitted)
    theirs.encode_special_tokens = True
    ours = tokenizers.Tokenizer.from_file(str(superwords / "tokenizer/tokenizer.json"))
    spellings = {}
    for name, token in ours.get_vocab().items():
        if (same := theirs.token_to_id(name)) is not None:
            spellings[token] = [same]
        elif "\ufffd" not in (text := ours.decode([token])):
            spellings[token] = theirs.encode(text).ids
    assert spellings[499] == [399] and sum(len(ids) > 1 for ids in spellings.values()) > 50
    before, tables = unique_state(old), 0
    for name, after in unique_state(moved.model).items():
        if len(after) == 500:
            rows = torch.stack([before[name][ids].mean(dim=0) for ids in spellings.values()])
            torch.testing.assert_close(after[list(spellings)], rows)
            tables += 1
        else:
            torch.testing.assert_close(after, 0 * after if "bigrams" in name else before[name])
    assert tables == (1 if preset == "tiny" else 3)


def test_a_sentencepiece_model_keeps_its_words_and_its_bytes(tmp_path, styles, superwords):
    tokenizer = shardmill.load_tokenizer(styles["sentencepiece"])
    old = small_model(vocab_size=tokenizer.vocab_size)
    flags = f"--shards {superwords} --init {make_run(tmp_path / 'base', old, tokenizer)}"
    train(tmp_path / "run", f"{flags} --new-vocabulary {UNTRAINED}", ROWS)
    moved, theirs = (
        shardmill.Run(tmp_path / "run"),
        tokenizers.Tokenizer.from_file(styles["sentencepiece"]),
    )
    new = {moved.tokenizer.token_bytes(token): token for token in range(500)}
    for text, names in {
        b" the": ["▁the"],
        b"e": ["e"],
        b" one of the": ["▁one", "▁of", "▁the"],
        "😀".encode()[:2]: ["<0xF0>", "<0x9F>"],
        b"<|endoftext|>": ["<s>"],
    }.items():
        expected = old.embedding.weight[list(map(theirs.token_to_id, names))].mean(dim=0)
        torch.testing.assert_close(moved.model.embedding.weight[new[text]], expected)


def test_a_class_of_transformers_is_moved_resumed_and_exported(tmp_path, superwords):
    save_with_transformers(base := tmp_path / "base", "phi", pad_token_id=40)  # its head has a bias
    flags = f"--shards {superwords} --init {base} --new-vocabulary"
    train(tmp_path / "still", f"{flags} {UNTRAINED}", ROWS)
    moved = shardmill.Run(tmp_path / "still")
    exported, text = from_transformers(moved.export(tmp_path / "export")), "Qz~Q"
    ids = moved.tokenizer.encode(text).tolist()
    before = logits_of(from_transformers(base), text.encode())[:, list(text.encode())]
    torch.testing.assert_close(logits_of(exported, ids)[:, ids], before, atol=1e-4, rtol=1e-4)
    assert (exported.config.vocab_size, exported.config.pad_token_id) == (500, None)

    whole = train(tmp_path / "run", f"{flags} --steps 4 --save-every 2 --keep-checkpoints 2", ROWS)
    rewind(tmp_path / "run", 2)
    assert column(train(tmp_path / "run", flags, ROWS)) == column(whole)


def test_a_further_table_of_tokens_is_refused(tmp_path, superwords):
    per_layer = {"vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 8}
    shape = {"head_dim": 8, "num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]}
    save_with_transformers(base := tmp_path / "base", "gemma3n_text", **per_layer, **shape)
    with pytest.raises(ShardmillError, match=r"cannot move the .*embed_tokens_per_layer"):
        train(tmp_path / "run", f"--shards {superwords} --init {base} --new-vocabulary", ROWS)


@pytest.mark.slow
def test_a_moved_model_starts_ahead_of_a_new_one(tmp_path, fitted, superwords):
    train(base := tmp_path / "base", f"--shards {dataset(tmp_path / 'old', fitted)} --steps 60")
    fresh = train(tmp_path / "fresh", f"--shards {superwords} --steps 10")
    flags = f"--shards {superwords} --init {base} --new-vocabulary --lr 0.01 --steps 10"
    assert train(tmp_path / "moved", flags)[-1]["val_bpb"] < fresh[-1]["val_bpb"]


def test_without_the_flag_both_ways_out_are_named(tmp_path, fitted, superwords):
    base = make_run(
        tmp_path / "base", small_model(vocab_size=400), shardmill.load_tokenizer(fitted)
    )
    with pytest.raises(ShardmillError, match=r"shardmill retokenize .* --new-vocabulary"):
        train(tmp_path / "run", f"--shards {superwords} --init {base}", ROWS)
    with pytest.raises(ShardmillError, match="--new-vocabulary needs --init"):
        train(tmp_path / "run", f"--shards {superwords} --new-vocabulary", ROWS)
    bare = make_run(tmp_path / "bare", small_model(vocab_size=500), None)
    with pytest.raises(ShardmillError, match="has no tokenizer"):
        train(tmp_path / "run", f"--shards {superwords} --init {bare} --new-vocabulary", ROWS)
    assert not (tmp_path / "run").exists()
