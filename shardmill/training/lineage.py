"""What `evaluate` must know of a model's past, which a run hands on to its fine-tunes."""

from typing import Any, NamedTuple

from shardmill.loader.state import saved_sources
from shardmill.model.base import VERSION_KEY
from shardmill.model.pretrained import is_run
from shardmill.training.checkpoint import open_checkpoint
from shardmill.training.init_weights import InitWeights


class Lineage(NamedTuple):
    # The rows of its first training. A fine-tune is scored on them too, to compare with its base.
    seq_len: int
    packing: str = "concat"
    document_mask: bool = False
    trained_on: tuple[str, ...] = ()  # the fingerprints of shards, as a loader's state has them
    # It may have met data that has no val split, which in another form `trained_on` would miss.
    met_unsplit_data: bool = False


def lineage_of(name: str, weights: InitWeights) -> Lineage:
    """`name` is a run, a checkpoint or a pretrained model, and `weights` what it holds."""
    if not is_run(name):
        is_export = bool(weights.base and VERSION_KEY in weights.base["config"])
        return Lineage(weights.max_seq_len, met_unsplit_data=is_export)
    state = open_checkpoint(name).state
    settings = state["settings"]
    if "lineage" in state:
        base = Lineage(**state["lineage"])
    elif settings.get("init"):
        base = Lineage(weights.max_seq_len)
    else:
        rows = settings.get("packing", "concat"), bool(settings.get("document_mask"))
        base = Lineage(weights.max_seq_len, *rows)
    own = saved_sources(state["loader"]) if settings.get("shards") else []
    used = [source["fingerprint"] for source in own if source["served"] or source["weight"]]
    return base._replace(
        trained_on=(*base.trained_on, *used),
        met_unsplit_data=base.met_unsplit_data or _has_unsplit_source(state),
    )


def _has_unsplit_source(state: dict[str, Any]) -> bool:
    """A source's checksum has a second part if it has a val split. Older runs do not say."""
    if "record" not in state:
        return "loader" in state
    return not all("-" in checksum for checksum in state["record"]["data_checksums"].values())
