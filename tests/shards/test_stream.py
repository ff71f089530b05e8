import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.shards.stream import Extent, Stream


def stream_over(folder, sizes, dtype):
    """Consecutive integers in files of these sizes, each behind a header and before a trailer."""
    whole, extents = np.arange(sum(sizes), dtype=dtype), []
    for number, part in enumerate(np.split(whole, np.cumsum(sizes)[:-1])):
        (folder / str(number)).write_bytes(b"abc" + part.tobytes() + b"trailer")
        extents.append(Extent(folder / str(number), 3, len(part)))
    return Stream(extents, dtype), whole


@given(st.lists(st.integers(0, 9), min_size=1), st.sampled_from(["u1", "<u2", "<i8"]), st.data())
def test_it_reads_like_one_array(tmp_path_factory, sizes, dtype, data):
    stream, whole = stream_over(tmp_path_factory.mktemp("s"), sizes, dtype)
    edge = st.integers(0, len(whole))
    ranges = data.draw(st.lists(st.tuples(edge, edge).map(sorted)))
    expected = [whole[start:stop].tolist() for start, stop in ranges]
    starts, lengths = [start for start, _ in ranges], [stop - start for start, stop in ranges]

    assert stream.gather(starts, lengths).tolist() == list(itertools.chain(*expected))
    assert [stream.read(*edges).tolist() for edges in ranges] == expected
    assert [stream.section(a, b).read(0, b - a).tolist() for a, b in ranges] == expected
    assert stream.gather(whole[::-1], [1] * len(whole)).tolist() == whole[::-1].tolist()
    assert [n for _, chunk in stream.chunks(4) for n in chunk] == whole.tolist()
    assert pickle.loads(pickle.dumps(stream)).read(0, len(whole)).tolist() == whole.tolist()


@pytest.mark.parametrize("edges", [(-1, 2), (5, 11), (10, 11)])
def test_a_range_outside_is_an_error(tmp_path, edges):
    stream, _ = stream_over(tmp_path, [5, 5], "<u2")
    stream.read(0, 10)  # with its files open, gather takes the short way
    with pytest.raises(IndexError):
        stream.read(*edges)
    with pytest.raises(IndexError):
        stream.gather([0, edges[0]], [1, edges[1] - edges[0]])


def test_a_range_that_ends_before_it_starts_is_an_error(tmp_path):
    with pytest.raises(IndexError):
        stream_over(tmp_path, [5, 5], "<u2")[0].read(4, 3)
