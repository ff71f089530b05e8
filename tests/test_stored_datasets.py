"""The datasets in tests/fixtures still open, whole."""

import shutil

import pytest

import shardmill
from tests.commands import contents, manifest, run
from tests.datasets import FIXTURES, RELEASES

TEXTS = ["The mill turns.", "日本語 😀", "<|endoftext|> stays text", "Grain, then flour."]


def texts_of(data):
    return [data.text(n) for n in range(len(data))]


@pytest.fixture(params=RELEASES)
def stored(request):
    return FIXTURES / request.param / "dataset"


def test_text_has_its_documents_and_their_origins(stored):
    run("shardmill", "verify", stored / "text")
    splits = [shardmill.open(stored / "text", split) for split in ("val", "train")]
    assert sorted(text for data in splits for text in texts_of(data)) == sorted(TEXTS)
    origins = {data.text(n): data.origin(n) for data in splits for n in range(len(data))}
    assert origins[TEXTS[3]].endswith("text.jsonl, line 4")


def test_a_lone_file_has_its_documents(stored):
    run("shardmill", "verify", stored / "lone/part.npy")
    assert sorted(texts_of(shardmill.open(stored / "lone/part.npy"))) == sorted(TEXTS)


def test_a_stray_shard_knows_its_vocabulary(stored, tmp_path):
    stray = shardmill.open(shutil.copy(stored / "text/text_train_000001.bin", tmp_path))
    assert (stray.vocab_size, stray.delimiter) == (257, 256)


def test_chat_has_its_mask(stored):
    run("shardmill", "verify", stored / "chat")
    chat = shardmill.open(stored / "chat")
    (batch,) = shardmill.Loader(chat, seq_len=chat.num_tokens - 1, batch_size=1, epochs=1)
    assert chat.tokenizer.decode(batch.y[batch.y >= 0].tolist()).startswith("Flour.")


def test_a_curated_dataset_has_its_documents_and_their_first_origins():
    folder = FIXTURES / "v1-3d4b139/dataset/curated"
    run("shardmill", "verify", folder)
    data = shardmill.open(folder)
    assert texts_of(data) == TEXTS
    assert data.origin(3).endswith("twice.jsonl, line 4")


def test_every_stored_dataset_is_sound():
    folders = [path.parent for path in FIXTURES.rglob("manifest.json")]
    assert len(folders) > 10
    for folder in folders:
        run("shardmill", "verify", str(folder).removesuffix(".shardmill"))


def test_a_dataset_of_version_2_has_its_splits():
    folder = FIXTURES / "v2-c0a1226/dataset/rows"
    run("shardmill", "verify", folder)
    val, train = (texts_of(shardmill.open(folder, split)) for split in ("val", "train"))
    assert (val, train) == (TEXTS[:1], TEXTS[1:])


def test_datasets_of_version_3_open_and_their_jobs_stay_finished(tmp_path, inline_workers):
    folder = shutil.copytree(FIXTURES / "v3-f4b4c5f/dataset", tmp_path / "copy")
    before = contents(folder)
    curated = shardmill.open(folder / "curated")
    assert (texts_of(curated), curated.columns().shape) == (TEXTS[1:], (3, 0))
    settings = curated.shards.manifest.settings
    assert "rules" not in settings
    assert settings["rules_version"] == manifest(folder / "curated")["settings"]["rules"]

    splits = ["val", *["train"] * 4]
    rows = [{"text": t, "split": s} for t, s in zip([*TEXTS, TEXTS[1]], splits, strict=True)]
    for fraction in (0.01, None):  # that version did not record which of the two it was
        shardmill.prepare(rows, folder / "rows", folder / "rows/tokenizer", val_fraction=fraction)
    shardmill.curate(folder / "rows", folder / "curated", dedup="exact")
    assert contents(folder) == before


def test_datasets_of_version_4_have_their_columns_and_edits():
    folder = FIXTURES / "v4-f7e916b/dataset"
    assert shardmill.open(folder / "scored").columns().to_pydict() == {
        "url": [f"https://example.org/{n}" for n in (1, 2, 3)],
        "tags": [["a"], ["a", "a"], ["a", "a", "a"]],
        "length": [34, 69, 5],
    }
    curated = shardmill.open(folder / "curated")
    assert curated.text(1) == "As before: Then we bake the bread."
    assert curated.columns("length").to_pydict() == {"length": [34, 69]}
    (edited,) = shardmill.show(curated, removed="repeated spans")
    assert (edited.document, edited.match.text) == (1, "Grain goes in and flour comes out.")
