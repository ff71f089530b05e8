"""Two gloo ranks against one process. The last test starts them with torchrun itself."""

import json
import re
import signal
import time

import numpy as np
import pytest

from shardmill.runs.history import RunHistory
from shardmill.training.checkpoint.reading import open_checkpoint
from tests.datasets import byte_tokenizer, make_dataset
from tests.training.checkpoint.test_resume import without_clock
from tests.training.runs import column, metrics, rewind, start, train, train_on_ranks

pytestmark = pytest.mark.slow

# Five rows over two ranks in passes of one: the shares differ, and a rank runs out of rows.
UNEVEN = "--batch-size 5 --micro-batch-size 1 --save-every 4 --val-every 4 --keep-checkpoints 9"


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    documents = [list(b"what is %d squared? %d" % (n, n * n)) for n in range(300)]
    masks = [[at >= n % 40 for at in range(len(ids))] for n, ids in enumerate(documents)]
    val = [*documents[:2], *(ids[::-1] for ids in documents[:7])]  # the ranks search for the copies
    return make_dataset(tmp_path_factory.mktemp("chat"), documents, val, masks=masks)


def close(ours, theirs):
    """A step with no target has a loss of None."""
    return ours is None if theirs is None else ours == pytest.approx(theirs, rel=1e-3)


def assert_same(found, expected):
    assert len(found) == len(expected) and {"loss", "grad_norm", "val_bpb"} < expected[-1].keys()
    for ours, theirs in zip(*map(without_clock, (found, expected)), strict=True):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            is_checksum = name.endswith("_text")
            assert ours[name] == theirs[name] if is_checksum else close(ours[name], theirs[name])


@pytest.mark.parametrize(
    ("parallel", "flags"),
    [
        ("ddp", "--shards {code} {chat} --packing best-fit --document-mask"),
        ("ddp", "--shards {code} --model tiny --curriculum lfr --lfr-phases 1:1 0.5:2"),
        ("fsdp", "--shards {code} {chat} --activation-checkpointing"),
        ("fsdp", "--shards {chat} --model tiny --optimizer sophia --hessian-every 2"),
    ],
)
def test_two_ranks_match_one_process_and_hand_over_to_it(tmp_path, code, chat, parallel, flags):
    flags = f"{flags.format(code=code, chat=chat)} {UNEVEN} --steps 12"
    alone = train(tmp_path / "alone", flags)
    assert_same(train_on_ranks(tmp_path / "two", f"{flags} --parallel {parallel}"), alone)
    rewind(tmp_path / "two", 8)
    assert_same(train(tmp_path / "two", flags), alone)


def test_one_process_hands_over_to_fsdp(tmp_path, code):
    flags = f"--shards {code} {UNEVEN} --steps 8"
    alone = train(tmp_path, flags)
    rewind(tmp_path, 4)
    assert_same(train_on_ranks(tmp_path, f"{flags} --parallel fsdp"), alone)


@pytest.mark.parametrize("flags", ["--precision fp16", "--precision bf16 --norm-weights"])
def test_fsdp_in_16_bits_follows_one_process(tmp_path, code, flags):
    flags = f"--shards {code} --steps 6 {flags}"
    two, alone = (
        train_on_ranks(tmp_path / "two", f"{flags} --parallel fsdp"),
        train(tmp_path, flags),
    )
    np.testing.assert_allclose(column(two), column(alone), atol=0.01)


def test_ranks_on_text_read_apart_and_stop_together_on_a_signal(tmp_path):
    byte_tokenizer().save(tmp_path / "tokenizer")
    rows = [json.dumps({"text": f"<{n}>"}) for n in range(3000)]
    (tmp_path / "text.jsonl").write_text("\n".join(rows))
    flags = f"--text {tmp_path}/text.jsonl --tokenizer {tmp_path}/tokenizer --steps 100000"
    run = tmp_path / "run"
    process = start(run, flags, ranks=2)
    while len(metrics(run)) < 3:
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    assert "stopped and saved" in process.communicate(timeout=60)[1]
    assert open_checkpoint(run).state.step == len(metrics(run))
    first, second = (
        set(re.findall(r"<\d+>", byte_tokenizer().decode(batch.x.flatten().numpy())))
        for batch in RunHistory(run).replay(2)[1]
    )
    assert first and second and not first & second
