"""Find out, from the call stack, which framework is starting to read a loader.

Lightning fetches each batch one step early and does not say so, which would make every resume skip
a batch. Only the call stack can tell an iterable that. This module imports no framework, and
changes nothing in one.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.utils.data import get_worker_info

# The modules that we look for on the stack, by the ends of their names.
_DATALOADER = "torch.utils.data._utils.fetch"
_STATEFUL_DATALOADER = "stateful_dataloader.stateful_dataloader"
_ACCELERATE = "accelerate.data_loader"
# Lightning's modules exist under both lightning.pytorch and pytorch_lightning.
_FETCHER, _COMBINED_LOADER = ".loops.fetchers", ".utilities.combined_loader"
_TRAINING_LOOPS = ".loops.fit_loop", ".loops.training_epoch_loop"
_OTHER_LOOPS = ".loops.evaluation_loop", ".loops.prediction_loop"

_USE_THE_ADAPTER = "In place of transformers.Trainer, use shardmill.TransformersTrainer"

# For each of Lightning's trainers, the epoch in which each order of rows began.
_first_epochs: WeakKeyDictionary[object, dict[str, int]] = WeakKeyDictionary()


class LightningLoop(NamedTuple):
    """What the loader needs to know of the Lightning loop that is reading it."""

    rank: int
    world_size: int
    trainer: Any
    is_training: bool
    fetches_ahead: Callable[[], bool]  # a function, since it is known only at the first batch

    def began_earlier(self, order: str) -> bool:
        """Record that this order of rows begins now, and return whether it also began earlier."""
        first_epochs, epoch = _first_epochs.setdefault(self.trainer, {}), self.trainer.current_epoch
        return first_epochs.setdefault(order, epoch) < epoch


def lightning_loop(caller: FrameType | None) -> LightningLoop | None:
    """Describe the Lightning loop above `caller`, or return None if there is none."""
    frame = _nearest(caller, _FETCHER)
    loop = _nearest(frame, *_TRAINING_LOOPS, *_OTHER_LOOPS)
    if frame is None or loop is None:
        return None
    fetcher, trainer = frame.f_locals["self"], loop.f_locals["self"].trainer
    ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    return LightningLoop(
        rank=ranks["rank"],
        world_size=ranks["num_replicas"],
        trainer=trainer,
        is_training=_is_in(loop, *_TRAINING_LOOPS),
        # It fetches ahead to learn which batch is the last, unless limit_train_batches says so.
        fetches_ahead=lambda: fetcher.length is None and hasattr(fetcher, "prefetch_batches"),
    )


def is_stateful_dataloader(caller: FrameType | None) -> bool:
    return _is_in(caller, _DATALOADER) and _nearest(caller, _STATEFUL_DATALOADER) is not None


def misuse(loader: object, caller: FrameType | None) -> str | None:
    """Return an error message if this caller would lose or repeat batches, and otherwise None."""
    if (worker := get_worker_info()) and worker.dataset is loader:
        return "a Loader prefetches by itself, and keeps one state: give num_workers=0"
    if _is_in(caller, _DATALOADER, _ACCELERATE) and _nearest(caller, _ACCELERATE):
        return (
            "accelerate would share this Loader's batches out a second time: read it directly, "
            f"with no DataLoader around it. {_USE_THE_ADAPTER}"
        )
    if caller and _is_in(caller, _DATALOADER):
        if caller.f_locals.get("auto_collation"):
            return f"a Loader makes whole batches: give batch_size=None. {_USE_THE_ADAPTER}"
        if _nearest(caller, _FETCHER):
            return "Lightning could not resume through a DataLoader: give it the Loader itself"
    if _nearest(caller, _FETCHER) and not _is_in(caller, _COMBINED_LOADER):
        return (
            "Lightning could not resume or restart a Loader through a wrapper: give it the Loader "
            "itself, and change batches in on_before_batch_transfer"
        )
    loop = _nearest(caller, *_TRAINING_LOOPS)
    if loop and loop.f_back and loop.f_back.f_code.co_name == "estimated_stepping_batches":
        trainer = loop.f_locals["self"].trainer
        if trainer.ckpt_path and not trainer.fit_loop.restarting:
            return (
                "trainer.estimated_stepping_batches makes Lightning start the Loader before it "
                "reads the checkpoint, so the data would start over: use trainer.max_steps"
            )
    return None


def _is_in(frame: FrameType | None, *modules: str) -> bool:
    """Return whether this frame runs the code of one of these modules."""
    return frame is not None and frame.f_globals.get("__name__", "").endswith(modules)


def _nearest(frame: FrameType | None, *modules: str) -> FrameType | None:
    """Walk up the stack from `frame`, and return the first frame that is in one of the modules."""
    while frame is not None and not _is_in(frame, *modules):
        frame = frame.f_back
    return frame
