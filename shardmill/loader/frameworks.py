"""Which framework is starting to read a loader, as the call stack shows.

Lightning holds a batch in reserve and does not say so, which would make every resume skip one. An
iterable has no other way to know. Nothing here imports a framework, or changes anything in one.
"""

from collections.abc import Callable
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch.utils.data import get_worker_info

_DATALOADER = "torch.utils.data._utils.fetch"
_STATEFUL_DATALOADER = "stateful_dataloader.stateful_dataloader"
_ACCELERATE = "accelerate.data_loader"
# Each is under both lightning.pytorch and pytorch_lightning.
_FETCHER, _COMBINED_LOADER = ".loops.fetchers", ".utilities.combined_loader"
_TRAINING_LOOPS = ".loops.fit_loop", ".loops.training_epoch_loop"
_OTHER_LOOPS = ".loops.evaluation_loop", ".loops.prediction_loop"

_USE_THE_ADAPTER = "In place of transformers.Trainer, use shardmill.TransformersTrainer"

# For each of Lightning's trainers, the epoch in which each order of rows began.
_first_epochs: WeakKeyDictionary[object, dict[str, int]] = WeakKeyDictionary()


class LightningLoop(NamedTuple):
    rank: int
    world_size: int
    trainer: object
    epoch: int
    is_training: bool
    fetches_ahead: Callable[[], bool]  # which is settled only once it asks for a batch

    def began_earlier(self, order: str) -> bool:
        """Record that this order of rows begins now, and say if it began in an earlier epoch."""
        first = _first_epochs.setdefault(self.trainer, {}).setdefault(order, self.epoch)
        return first < self.epoch


def lightning_loop(caller: FrameType | None) -> LightningLoop | None:
    frame = _nearest(caller, _FETCHER)
    loop = _nearest(frame, *_TRAINING_LOOPS, *_OTHER_LOOPS)
    if frame is None or loop is None:
        return None
    fetcher, trainer = frame.f_locals["self"], loop.f_locals["self"].trainer
    ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    return LightningLoop(
        ranks["rank"],
        ranks["num_replicas"],
        trainer,
        trainer.current_epoch,
        is_training=_is_in(loop, *_TRAINING_LOOPS),
        # The reserve shows it which batch is the last, unless limit_train_batches does.
        fetches_ahead=lambda: fetcher.length is None and hasattr(fetcher, "prefetch_batches"),
    )


def is_stateful_dataloader(caller: FrameType | None) -> bool:
    return _is_in(caller, _DATALOADER) and _nearest(caller, _STATEFUL_DATALOADER) is not None


def misuse(loader: object, caller: FrameType | None) -> str | None:
    """Why this caller would lose or repeat batches, and what to do."""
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
    return frame is not None and frame.f_globals.get("__name__", "").endswith(modules)


def _nearest(frame: FrameType | None, *modules: str) -> FrameType | None:
    while frame is not None and not _is_in(frame, *modules):
        frame = frame.f_back
    return frame
