"""Every format that opens can be curated, and origins and masks travel with each document."""

from pathlib import Path

import numpy as np
import pytest

import shardmill
from tests.commands import contents, manifest, refused, run, stream, write_bare, write_llmc
from tests.curating import dataset, removed, sentences, texts
from tests.datasets import byte_tokenizer, make_dataset
from tests.references import expected, reference
from tests.shards.layouts import write_datatrove, write_dolma, write_litdata, write_megatron
from tests.shards.test_layouts import with_masks

EOS = 50256
TEXTS = sentences(40)
COPIES = [*TEXTS, *TEXTS[:10], *(f"{text}!" for text in TEXTS[10:20])]

LAYOUTS = {
    "llmc": lambda docs: [
        write_llmc(Path(f"in/x_train_00000{n + 1}.bin"), part)
        for n, part in enumerate(np.array_split(np.roll(np.concatenate(docs), 1), 3))
    ],
    "raw": lambda docs: write_bare(Path("in/train.bin"), np.concatenate(docs)),
    "wide": lambda docs: write_bare(Path("in/part-0.npy"), np.concatenate(docs), "<u4"),
    "megatron": lambda docs: write_megatron(Path("in/c"), docs, dtype="<i4"),
    "no delimiter": lambda docs: write_megatron(Path("in/c"), [d[:-1] for d in docs]),
    "datatrove": lambda docs: write_datatrove(Path("in/a.ds"), docs),
    "dolma": lambda docs: write_dolma(Path("in/a.npy"), docs),
    "litdata": lambda docs: write_litdata(Path("in"), [docs[:25], docs[25:]]),
}


def closed(documents):
    return [np.array([*reference("gpt2")[0](text), EOS]) for text in documents]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_programs_shards(layout):
    LAYOUTS[layout](closed(COPIES))
    before = contents(Path("in"))
    source = shardmill.open("in", tokenizer="gpt2", delimiter="none" if "no " in layout else None)
    data = shardmill.curate(source, "out", dedup="near")
    assert stream(Path("out")) == expected("gpt2", TEXTS)
    assert data.tokens.dtype == np.uint16 and contents(Path("in")) == before
    assert [line["match"]["document"] for line in removed("out")] == list(range(20))
    for number in (0, 25, 39):
        place = source.origin(number).replace(",", "").split(" token ")
        assert data.origin(number) == f"{Path(place[0]).resolve()}, token {place[1]}"


def test_convert_too_gives_documents_with_no_delimiter_the_vocabularys_own():
    LAYOUTS["no delimiter"](closed(TEXTS))
    run("shardmill", "convert", "in", "out", "--to=llmc", "--tokenizer=gpt2", "--delimiter=none")
    assert stream(Path("out")) == expected("gpt2", TEXTS)
    assert shardmill.open("out").tokenizer.delimiter == EOS


def test_formats_mix_and_a_folder_is_made_of_a_single_file():
    LAYOUTS["megatron"](closed(TEXTS[:30]))
    dataset("ours", TEXTS[20:], tokenizer="gpt2")
    run(
        "shardmill",
        "curate",
        "in/c.bin",
        "ours",
        "--out",
        "out",
        "--dedup",
        "exact",
        "--tokenizer",
        "gpt2",
    )
    assert texts("out") == TEXTS


@pytest.mark.parametrize("has_manifest", [True, False])
def test_val_that_was_cut_inside_a_document_stays_as_it_is(has_manifest):
    shardmill.prepare([{"text": text} for text in TEXTS], "in", val_tokens=150, shard_size=1000)
    if not has_manifest:
        for path in Path("in").iterdir():
            path.rename(path.name if path.suffix != ".bin" else path)
    source = shardmill.open("in")
    fragment = int(source.starts.read(0, 1)[0])
    assert fragment > 0
    assert "kept 1 fragment" in run("shardmill", "curate", "in", "--out", "copy").out
    assert stream(Path("copy")) == stream(Path("in")) and texts("copy") == texts("in")

    # Anywhere else, the rest of that document would read as the end of another.
    shardmill.curate(["in", "in"], "out", shuffle=True)
    assert stream(Path("out"), "val") == 2 * stream(Path("in"), "val")
    assert sorted(texts("out")) == sorted(2 * texts("in"))
    assert manifest(Path("out"))["counts"]["removed_tokens"] == {"fragment": 2 * fragment}
    assert [line["document"] for line in removed("out")] == [None, None]


def test_a_val_shard_that_a_glob_lists_stays_val():
    dataset("in", TEXTS[5:], TEXTS[:5])
    run("shardmill", "curate", *sorted(Path("in").glob("*.bin")), "--out", "out")
    assert (texts("out", "val"), texts("out")) == (TEXTS[:5], TEXTS[5:])


def test_a_test_shard_that_a_glob_lists_is_refused():
    for name in ("train", "test"):
        write_llmc(Path(f"x_{name}_000000.bin"), np.roll(np.concatenate(closed(TEXTS)), 1))
    message = refused("shardmill", "curate", *Path().glob("*.bin"), "--out", "out")
    assert "x_test_000000.bin is a test split" in message


def test_conversations_in_two_chat_templates_are_refused():
    for name in "ab":
        tokenizer = byte_tokenizer().with_chat_template(name + "{{ messages }}")
        make_dataset(name, [[1, 2]], tokenizer=tokenizer, masks=[[0, 1]])
    assert "--chat-template FILE" in refused("shardmill", "curate", "a", "b", "--out", "out")


def masks_by_document(path):
    data = shardmill.open(path)
    edges = [*data.starts.read(0, len(data)), data.num_tokens]
    return {data.text(n): data.mask.read(*edges[n : n + 2]).tolist() for n in range(len(data))}


@pytest.mark.parametrize("shuffle", [False, True])
def test_masks_travel_and_a_source_with_none_is_all_trained_on(shuffle):
    rng, documents = np.random.default_rng(0), sentences(400)
    masks = [rng.integers(0, 2, len(text)) for text in documents]
    dataset("chat", documents + documents[:9], masks=masks + masks[:9], shard_size=7000)
    dataset("plain", ["plain text"])
    shardmill.curate(["plain", "chat"], "out", dedup="exact", shuffle=shuffle, shard_size=5000)
    wanted = {text: [0, *mask] for text, mask in zip(documents, masks, strict=True)}
    assert masks_by_document("out") == wanted | {"plain text": [1] * 11}
    run("shardmill", "verify", "out")


@pytest.mark.parametrize("layout", ["neox chat", "olmo", "datatrove"])
def test_other_programs_masks_travel_too(layout):
    documents = closed(TEXTS)
    masks = [np.arange(len(ids)) >= n % 9 + 1 for n, ids in enumerate(documents)]
    _, mask_file = with_masks(Path("in"), layout, documents, masks)
    command = ["shardmill", "curate", "in", "--out", "out", "--shuffle", "--tokenizer", "gpt2"]
    run(*command)
    # The delimiter moves to the front, and is still trained on.
    wanted = {text: np.roll(mask, 1).tolist() for text, mask in zip(TEXTS, masks, strict=True)}
    assert masks_by_document("out") == wanted
    with_masks(Path("in"), layout, documents, [np.arange(len(ids)) > 0 for ids in documents])
    assert f"{mask_file} has changed" in refused(*command)


def test_sources_that_do_not_go_together_are_refused():
    make_dataset("a", [[1, 2]])
    make_dataset("other", [[1, 2]], tokenizer=byte_tokenizer(300))
    make_dataset("delimited", [[1, 2]], tokenizer=byte_tokenizer().with_delimiter(0))
    write_bare(Path("stream/train.bin"), range(100))
    write_bare(Path("unknown/train.bin"), [1, 2, 9] * 99)
    for sources, message in {
        "a other": "different vocabularies: convert one with `shardmill retokenize other",
        "a delimited": "a dataset has one delimiter",
        "stream --delimiter none": "has no documents",
        "unknown --delimiter 9 --dedup near": "--tokenizer",
        "missing": "no such file",
        ".": "a folder of datasets",
    }.items():
        assert message in refused("shardmill", "curate", *sources.split(), "--out", "out")
    Path("link").symlink_to("a")
    assert "is a source" in refused("shardmill", "curate", "a", "--out", "link", "--overwrite")
    shardmill.curate("unknown", "out", delimiter=9, shuffle=True)  # this needs no text
    assert stream(Path("out")) == [9, 1, 2] * 99


@pytest.mark.parametrize("name", ["data_train_000002.bin", "index/data_train_000001.bin.origins"])
def test_a_damaged_source_is_named(name):
    dataset("in", TEXTS, shard_size=2000)
    data = bytearray(Path("in", name).read_bytes())
    data[-2] ^= 1
    Path("in", name).write_bytes(data)
    assert f"{name} is damaged" in refused("shardmill", "curate", "in", "--out", "out")
