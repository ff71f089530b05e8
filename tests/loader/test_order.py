import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.loader.order import Permutation


@given(st.integers(0, 5000), st.integers(0, 2**70), st.integers(0, 9))
def test_it_is_a_bijection(size, seed, epoch):
    assert sorted(Permutation(size, seed, epoch)[np.arange(size)]) == list(range(size))


def test_any_item_is_as_likely_in_any_place():
    table = np.zeros((5, 5))
    for seed in range(1000):
        table[np.arange(5), Permutation(5, seed, 0)[np.arange(5)]] += 1
    assert ((table - 200) ** 2 / 200).sum() < 50  # chi-squared: 20 is expected


def test_neighbours_land_anywhere_in_a_huge_range():
    values = Permutation(10**15, 0, 0)[np.arange(10_000)] / 10**15
    assert np.histogram(values, 10, (0, 1))[0].min() > 900
    assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 0.04


def test_an_index_outside_is_an_error():
    with pytest.raises(IndexError):
        Permutation(5, 0, 0)[np.array([5])]
