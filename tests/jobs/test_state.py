"""The plan of shards depends on the segments' counts, and not on how their results arrive."""

from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.jobs.job import ShardLimits
from shardmill.jobs.journal import Part, SegmentId, SegmentResult
from shardmill.jobs.state import JobState
from shardmill.shards.formats.base import Vocabulary
from shardmill.shards.writer import Writer
from tests.datasets import byte_tokenizer

tokens_by_task_and_segment = st.lists(
    st.lists(st.integers(0, 30), min_size=1, max_size=3), max_size=5
)


@settings(max_examples=100)
@given(tokens_by_task_and_segment, st.integers(1, 40), st.integers(0, 50), st.data())
def test_results_in_any_order_and_repeated_put_each_token_in_one_shard(
    tasks, shard_size, val_tokens, data
):
    results, tokens = [], []
    for task, counts in enumerate(tasks):
        for batch, count in enumerate(counts):
            segment, parts = (
                SegmentId(task, batch, task, 0),
                {"train": Part(count, 1, "")} if count else {},
            )
            following = batch + 1 if batch + 1 < len(counts) else None
            results.append(
                SegmentResult(segment, following, False, parts, 1, 1, {"tokens": count}, [])
            )
            tokens += [(segment, offset) for offset in range(count)]
    expected = {
        (split, start // shard_size): own[start : start + shard_size]
        for split, own in {"val": tokens[:val_tokens], "train": tokens[val_tokens:]}.items()
        for start in range(0, len(own), shard_size)
    }

    writer = Writer.to_folder("unused", "data", Vocabulary.of(byte_tokenizer()))
    limits = ShardLimits(shard_size, val_tokens)
    state = JobState(writer, limits)
    state.replay(data.draw(st.permutations(results + results[::2])))
    state.set_task_count(len(tasks))
    assert state.counts()["tokens"] == len(tokens)
    assert expected == {
        (shard.split, shard.number): [
            (part.segment, offset)
            for part in shard.slices
            for offset in range(part.start, part.stop)
        ]
        for shard in state.unwritten.values()
    }
