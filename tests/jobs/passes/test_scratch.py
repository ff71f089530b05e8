import numpy as np
import pytest

from shardmill.jobs.passes.scratch import LostScratch, Scratch
from shardmill.storage.folder import folder_at


@pytest.mark.parametrize("damage", ["cut", "zeros before", "zeros after", "gone"])
def test_rows_are_picked_whole_or_not_at_all(tmp_path, damage):
    rows = np.random.default_rng(0).integers(1, 256, (9000, 50), np.uint8)
    scratch, wanted = Scratch(folder_at(tmp_path)), [0, 1, 700, 4000, 8999]
    scratch.write("a", [rows.ravel()])
    assert scratch.pick("a", 50, wanted) == [rows[n].tobytes() for n in wanted]

    data = (path := tmp_path / "a").read_bytes()
    middle = data.index(rows[4000].tobytes()) + 25
    path.unlink()
    if damage != "gone":
        before, after = data[:middle], data[middle:]
        torn = {"zeros before": bytes(middle) + after, "zeros after": before + bytes(len(after))}
        path.write_bytes(torn.get(damage, before))
    with pytest.raises(LostScratch):
        scratch.pick("a", 50, [4000])
