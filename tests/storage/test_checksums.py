import numpy as np
import pytest
import xxhash

from shardmill.storage.checksums import additive_checksum, cancellable_checksum, file_checksum

DATA = np.random.default_rng(0).bytes(300_000)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return str(tmp_path / "data")


def test_several_files_are_hashed_end_to_end(path):
    assert file_checksum(path) == xxhash.xxh3_64_hexdigest(DATA)
    assert file_checksum(path, path) == xxhash.xxh3_64_hexdigest(DATA + DATA)


def test_a_cancelled_checksum_is_none(path):
    assert cancellable_checksum(path, lambda: False) == xxhash.xxh3_64_hexdigest(DATA)
    assert cancellable_checksum(path, lambda: True) is None


@pytest.mark.parametrize("cut", [0, 1, 65_536, 65_537, 298_975])
def test_the_shares_of_an_additive_checksum_add_up_however_the_file_is_divided(path, cut):
    chunks = [DATA[at : at + 65_536] for at in range(0, len(DATA), 65_536)]
    expected = sum(xxhash.xxh3_64_intdigest(chunk, n) for n, chunk in enumerate(chunks))
    size = len(DATA) - 1024  # as for a shard, whose size leaves out its header
    shares = additive_checksum(path, 0, cut, size) + additive_checksum(path, cut, size, size)
    assert shares % 2**64 == expected % 2**64
