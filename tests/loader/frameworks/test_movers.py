"""Each framework's own way to move a batch."""

import pytest
import torch
from accelerate.utils import send_to_device
from lightning.pytorch.utilities import move_data_to_device
from torch.overrides import TorchFunctionMode
from torch.utils.data._utils.pin_memory import pin_memory

from shardmill import Loader
from tests.loader.helpers import FIELDS

TENSORS = (*FIELDS, "cu_seqlens")


@pytest.mark.parametrize("move", [send_to_device, move_data_to_device])
def test_all_fields_move_whenever_they_are_made(data, move):
    batch = next(Loader(data, seq_len=32, batch_size=4, position=True))
    moved = move({"nested": [batch]}, "meta")["nested"][0]
    for name in TENSORS:
        there, here = getattr(moved, name), getattr(batch, name)
        assert there.is_meta and here.is_cpu
        assert (there.shape, there.dtype) == (here.shape, here.dtype)
    assert moved.max_seqlen == batch.max_seqlen
    assert moved.row_id.tolist() == batch.row_id.tolist()


def test_torch_asks_to_pin_all_fields_whenever_they_are_made(data):
    pinned = []

    class Pinning(TorchFunctionMode):
        """Pinning needs a GPU, so this notes the request and gives a copy."""

        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function is not torch.Tensor.pin_memory:
                return function(*arguments, **keywords or {})
            pinned.append(arguments[0].clone())
            return pinned[-1]

    batch = next(Loader(data, seq_len=32, batch_size=4, position=True))
    with Pinning():
        batch = pin_memory(batch)
        assert {id(getattr(batch, name)) for name in TENSORS} == set(map(id, pinned))
