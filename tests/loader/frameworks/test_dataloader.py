import gc

import pytest
from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from shardmill import Loader, ShardmillError
from tests.loader.frameworks.helpers import rows, unbroken
from tests.loader.helpers import contents, take

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:torch"),
]

SIZE = {"seq_len": 32, "batch_size": 5, "packing": "best-fit"}
PASS = SIZE | {"split": "val", "epochs": 1}


def stateful(loader, state=None):
    batches = StatefulDataLoader(loader, batch_size=None)
    batches.load_state_dict(state or {})
    return batches


def test_a_resume_after_any_batch_goes_on_and_the_next_pass_is_whole(data):
    one, first = list(Loader(data, **PASS)), stateful(Loader(data, **PASS))
    states = [first.state_dict(), *(first.state_dict() for _ in first)]
    assert len(states) == len(one) + 1 > 4
    for step, state in enumerate(states):
        resumed = stateful(Loader(data, **PASS), state)
        assert contents(list(resumed)) == contents(one[step:])
    assert rows(resumed) == rows(one)
    assert rows(stateful(Loader(data, **PASS), first.state_dict())) == rows(one)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_workers_are_refused(data, kind, monkeypatch, request):
    # The error keeps torch's iterator in a cycle, whose end waits this long for each worker.
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    request.addfinalizer(gc.collect)
    with pytest.raises(ShardmillError, match="num_workers=0"):
        take(kind(Loader(data, **SIZE), batch_size=None, num_workers=2), 1)


def test_under_accelerate_a_dataloader_is_refused(data):
    for kind in (DataLoader, StatefulDataLoader):
        with pytest.raises(ShardmillError, match="no DataLoader around it"):
            take(Accelerator(cpu=True).prepare(kind(Loader(data), batch_size=None)), 1)


def test_a_plain_dataloader_passes_batches_on_or_is_refused(data):
    loader = Loader(data, **SIZE)
    seen = take(DataLoader(loader, batch_size=None), 2) + take(loader, 1)
    assert rows(seen) == unbroken(data, 3, **SIZE)
    with pytest.raises(ShardmillError, match="batch_size=None"):
        take(DataLoader(loader), 1)


def test_workers_that_each_read_everything_are_refused(data, monkeypatch, request):
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    request.addfinalizer(gc.collect)

    class Wrapper(IterableDataset):
        def __iter__(self):
            return iter(Loader(data, **SIZE))

    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    with pytest.raises(ShardmillError, match="all 2 processes would read the same rows"):
        take(DataLoader(Wrapper(), batch_size=None, **workers), 2)
