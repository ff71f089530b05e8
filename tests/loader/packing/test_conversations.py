"""No reply is trained without its start, and what that leaves out is counted."""

import itertools

import numpy as np
import pytest

import shardmill
from shardmill import Loader, ShardmillError, stream
from shardmill.loader.packing import conversations
from shardmill.loader.packing.conversations import count_left_out, longest_conversation
from shardmill.loader.text_loader import TextLoader
from shardmill.ops.convert.convert import convert
from shardmill.readers import ReadOptions
from tests.loader.helpers import (
    contents,
    conversation,
    dataset,
    joined,
    numbered,
    runs,
    take,
    through_json,
    tokenizer,
    write_jsonl,
)
from tests.servers import http_server

ROW = 16


def documents(count=120, seed=0):
    """Numbered documents and their masks. Every fifth is plain, and some have no reply."""
    rng = np.random.default_rng(seed)
    texts, masks = numbered(rng.integers(2, 40, count)), []
    for number, text in enumerate(texts):
        prompt, turn = rng.integers(1, 25), rng.integers(2, 9)
        replies = [at >= prompt and (at - prompt) // turn % 2 == 0 for at in range(len(text))]
        masks.append(replies if number % 5 else [True] * len(text))
    return texts, masks


def targets(texts, masks, row=None):
    """The tokens to train on. With `row`, a conversation gives only those of its first row."""
    return sorted(
        token
        for text, mask in zip(texts, masks, strict=True)
        for token in itertools.compress(text, mask if mask[0] else mask[:row])
    )


def trained(batches):
    y = joined(batches, "y")
    return sorted(y[y != -100].tolist())


def as_examples(texts, masks):
    return stream.shift(
        stream.Encoded(np.array([4999, *text]), np.array([0, *mask]), number)
        for number, (text, mask) in enumerate(zip(texts, masks, strict=True))
    )


def counts_of(texts, masks):
    chats = [mask for mask in masks if not mask[0]]
    cut, lost = sum(any(mask[ROW:]) for mask in chats), sum(sum(mask[ROW:]) for mask in chats)
    return (
        f"cut {cut} of {len(chats)} conversations, which leaves out {lost} of "
        f"{sum(map(sum, chats))} reply tokens"
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_conversation_gives_its_first_row_and_a_plain_document_all(tmp_path, capsys, seed):
    texts, masks = documents(seed=seed)
    loader = Loader(dataset(tmp_path / "a", texts, masks=masks), seq_len=ROW, epochs=2, seed=seed)
    batches = list(loader)
    assert trained(batches) == sorted(targets(texts, masks, ROW) * 2)
    for _, number, x, y in runs(batches):
        if not masks[number][0]:
            assert x == [4999, *texts[number]][:ROW]
            assert len(texts[number]) < ROW or set(y) != {-100}
    assert capsys.readouterr().err.count(counts_of(texts, masks)) == 1
    source = loader.sources[0]
    assert counts_of(texts, masks) in source.left_out.describe(ROW)
    assert (
        2 * (source.data.num_tokens - source.left_out.tokens)
        == (joined(batches, "document") >= 0).sum()
    )
    assert longest_conversation(source.data) == 1 + max(len(m) for m in masks if not m[0])


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_a_source_knows_the_size_of_its_first_epoch(tmp_path, packing):
    texts, masks = documents()
    path = dataset(tmp_path / "a", texts, masks=masks)
    loader = Loader(path, seq_len=ROW, packing=packing, epochs=1)
    rows = sum(int((batch.row_source == 0).sum()) for batch in loader)
    assert loader.sources[0].padded_tokens == rows * ROW


def test_concat_that_was_asked_for_keeps_every_reply(tmp_path, capsys):
    texts, masks = documents()
    path = dataset(tmp_path / "a", texts, masks=masks)
    loader = Loader(path, seq_len=1, packing="concat", epochs=1, batch_size=512)
    assert trained(list(loader)) == targets(texts, masks)
    assert not loader.sources[0].left_out.tokens
    rows = stream.pack(as_examples(texts, masks), ROW, "concat")
    assert trained(list(stream.collate(rows, 64))) == targets(texts, masks)
    old = Loader(path, seq_len=ROW, epochs=1)
    old.continue_conversations()
    assert trained(list(old)) == targets(texts, masks)
    assert not capsys.readouterr().err


def test_shares_ranks_and_resuming_hold_in_a_mix(tmp_path, capsys):
    texts, masks = documents()
    web = dataset(tmp_path / "web", numbered([50] * 20))
    mix = {web: 1, dataset(tmp_path / "chat", texts, masks=masks): 3}
    size = {"seq_len": ROW, "batch_size": 8}
    whole = take(loader := Loader(mix, **size), 40)
    source = joined(whole, "source")
    assert abs(int((source == 1).sum()) - 3 * int((source == 0).sum())) <= 4 * ROW
    second = take(Loader(mix, rank=1, world_size=2, **size), 40)
    assert [batch.y.tolist() for batch in second] == [batch.y[4:].tolist() for batch in whole]
    assert capsys.readouterr().err.count("leaves out") == 1
    resumed = Loader(mix, **size)
    resumed.silence()
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert contents(take(resumed, 9)) == contents(take(loader, 9))
    assert not capsys.readouterr().err
    with pytest.raises(ShardmillError, match="packing='best-fit', not 'concat'"):
        Loader(mix, packing="concat", **size).load_state_dict(loader.state_dict())


def test_the_end_of_a_conversation_whose_start_is_in_another_split_is_left_out(tmp_path):
    texts, masks = numbered([12] * 3), [[False] * 3 + [True] * 9] * 3
    data = shardmill.open(dataset(tmp_path / "a", texts, masks=masks)).section(6, 39)
    assert trained(list(Loader(data, seq_len=ROW, epochs=1))) == targets(texts[1:], masks[1:])
    assert count_left_out(data, ROW).reply_tokens == 6


def test_a_large_remote_dataset_is_counted_from_a_sample(tmp_path, monkeypatch):
    texts = [[1] * (n % 7 * 10 + 10) for n in range(7000)]
    masks = [[False] * 5 + [True] * (len(text) - 5) for text in texts]
    path = dataset(tmp_path / "a", texts, masks=masks, shard_size=10**6)
    exact = count_left_out(shardmill.open(path), 40)
    assert (exact.conversations, exact.reply_tokens, exact.is_estimate) == (3000, 60_000, False)
    monkeypatch.setattr(conversations, "_REMOTE_SAMPLE", (4, 2800))
    with http_server(tmp_path) as server:
        data = shardmill.open(f"{server.url}/a")
        read, real = [], data.mask.read
        monkeypatch.setattr(data.mask, "read", lambda a, b: read.append(b - a) or real(a, b))
        estimate = count_left_out(data, 40)
    assert 0 < sum(read) < data.num_tokens / 20
    assert estimate.reply_tokens == pytest.approx(exact.reply_tokens, rel=0.05)
    assert "from a sample" in estimate.describe(40)


def chat_loader(tmp_path, **more):
    turns = [conversation(f"{n} " * (n % 12), f"{n}! " * (n % 7 + 1)) for n in range(1, 60)]
    path = write_jsonl(tmp_path / "chat.jsonl", ({"messages": turn} for turn in turns))
    encoded = list(stream.tokenize(turns, tokenizer()))
    more |= {"options": ReadOptions(chat=True), "val_fraction": 0}
    return TextLoader({path: 1}, tokenizer(), **more), encoded


def test_streamed_conversations_are_cut_in_the_same_way(tmp_path, capsys):
    loader, encoded = chat_loader(tmp_path, seq_len=80, batch_size=4, epochs=1)
    first = next(loader)
    loader.close()  # so that its buffer is made twice
    batches = [first, *loader]
    kept = [e.tokens[:80].tolist() for e in encoded if e.mask[:81].any()]
    assert 0 < len(kept) < len(encoded)
    assert sorted(x for _, _, x, _ in runs(batches)) == sorted(kept)
    lost = sum(int(e.mask[81:].sum()) for e in encoded)
    assert loader.sources[0].left_out.reply_tokens == lost
    assert capsys.readouterr().err.count(f"leaves out {lost} of") == 1


@pytest.mark.parametrize("packing", [None, "best-fit"])
def test_the_stream_packs_conversations_as_the_loader_does(capsys, packing):
    texts, masks = documents()
    rows = stream.pack(as_examples(texts, masks), ROW, packing)
    assert trained(list(stream.collate(rows, 64))) == targets(texts, masks, ROW)
    assert capsys.readouterr().err.count(counts_of(texts, masks)) == 1


@pytest.mark.parametrize("epochs", [1, None])
def test_a_source_of_which_no_target_fits_is_refused(tmp_path, epochs):
    texts, masks = numbered([30] * 9), [[False] * 20 + [True] * 10] * 9
    examples = list(as_examples(texts, masks))
    for batches in (
        Loader(dataset(tmp_path / "a", texts, masks=masks), seq_len=ROW, epochs=epochs),
        chat_loader(tmp_path, seq_len=ROW, epochs=epochs)[0],
        stream.pack(examples if epochs else itertools.cycle(examples), ROW),
    ):
        with pytest.raises(ShardmillError, match="raise seq_len"):
            next(batches)


@pytest.mark.parametrize("format", ["llmc", "datatrove"])
def test_what_prep_and_curate_wrote_is_told_apart(tmp_path, format):
    story = "A plain story that fills more than one row. " * 4
    rows = [{"prompt": f"Count to {n}.", "completion": "one two " * n} for n in range(1, 9)]
    same = {"tokenizer": tokenizer(), "val_fraction": 0, "workers": 1}
    chat = shardmill.prepare(
        write_jsonl(tmp_path / "chat.jsonl", rows), tmp_path / "chat", chat=True, **same
    )
    web = shardmill.prepare(
        write_jsonl(tmp_path / "web.jsonl", [{"text": story}]), tmp_path / "web", **same
    )
    shardmill.curate([chat, web], tmp_path / "both", workers=1)
    convert(str(tmp_path / "both"), str(tmp_path / "out"), to=format, workers=1)
    loader = Loader(tmp_path / "out", seq_len=96, epochs=1)
    data, found = loader.sources[0].data, {}
    for _, number, x, y in runs(batches := list(loader)):
        found.setdefault(data.text(number), []).append((x, y))
    assert sum(len(x) for x, _ in found.pop(story)) >= len(story)
    assert [len(parts) for parts in found.values()] == [1] * len(rows)
    assert len(trained(batches)) == loader.sources[0].left_out.kept_targets
