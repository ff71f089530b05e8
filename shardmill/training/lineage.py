"""What `evaluate` must know of a model's past, which a run hands on to its fine-tunes."""

from typing import Any, NamedTuple

from shardmill.loader.state import saved_sources
from shardmill.model.pretrained import is_run
from shardmill.training.checkpoint import open_checkpoint


class Lineage(NamedTuple):
    """The defaults are those of a pretrained model."""

    # The rows of its first training. A fine-tune is scored on them too, to compare with its base.
    packing: str = "concat"
    document_mask: bool = False
    trained_on: tuple[str, ...] = ()  # the fingerprints of shards, as a loader's state has them

    @classmethod
    def saved(cls, state: dict[str, Any]) -> "Lineage":
        """Of a checkpoint: what it has from its base, and its own sources."""
        settings, base = state["settings"], state.get("lineage")
        packing, has_mask = settings.get("packing", "concat"), bool(settings.get("document_mask"))
        own = saved_sources(state["loader"]) if settings.get("shards") else []
        used = [source["fingerprint"] for source in own if source["served"] or source["weight"]]
        if base:
            return cls(base["packing"], base["document_mask"], (*base["trained_on"], *used))
        if settings.get("init"):
            return cls(trained_on=tuple(used))
        return cls(packing, has_mask, tuple(used))


def lineage_of(name: str) -> Lineage:
    """`name` is a run, a checkpoint or a pretrained model."""
    return Lineage.saved(open_checkpoint(name).state) if is_run(name) else Lineage()
