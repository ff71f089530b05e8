"""The checks that each process makes, alone or under torchrun, in a folder with shards/web."""

import os

import torch.distributed as dist

from shardmill import Loader, ShardmillError
from tests.commands import ROOT
from tests.loader.frameworks.helpers import batches_read, trained_on, unbroken
from tests.loader.frameworks.llama import check_a_step
from tests.loader.helpers import take
from tests.test_docs import blocks

RANKS = {"rank": int(os.environ.get("RANK", 0)), "world_size": int(os.environ.get("WORLD_SIZE", 1))}
SIZE = {"seq_len": 64, "batch_size": 8}


def check_example(word, count, **settings):
    """An example of the manual sees the batches of an unbroken run, and reads no past ones."""
    (code,) = [
        code for code in blocks(ROOT / "docs/guides/frameworks.md", "python") if word in code
    ]
    expected = unbroken("shards/web", count, **SIZE, **RANKS, **settings)
    printed = []
    with trained_on() as seen, batches_read() as read:
        exec(code, {"__name__": __name__, "print": printed.append})
    if word == "StatefulDataLoader":  # it has no model
        batches = take(Loader("shards/web", **SIZE, **RANKS), count)
        assert [ids.tolist() for ids in printed] == [batch.row_id.tolist() for batch in batches]
    else:
        assert seen == expected
    assert [read.count(batch) for batch in expected[: count // 2]] == [1] * (count // 2)


def refusal_of(**ranks):
    try:
        next(Loader("shards/web", **SIZE, **ranks))
    except ShardmillError as error:
        return str(error)
    return ""


def main():
    check_example("StatefulDataLoader", 8)
    check_example("lightning", 8)
    assert refusal_of(**RANKS) == refusal_of(world_size=1) == ""
    assert ("all 2 processes would read the same rows" in refusal_of()) == dist.is_initialized()
    check_example("Accelerator", 8)
    check_example("TransformersTrainer", 16, packing="best-fit")
    check_a_step("shards/web", "best-fit")
    print(f"rank {RANKS['rank']} passed")


if __name__ == "__main__":
    main()
