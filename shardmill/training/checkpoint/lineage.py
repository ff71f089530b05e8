"""What `evaluate` must know of a model's past, which a run hands on to its fine-tunes."""

from typing import Any, NamedTuple

from shardmill.loader.state import saved_sources
from shardmill.model.hf.export_state import upgrade
from shardmill.model.hf.files import is_run
from shardmill.training.checkpoint.files import open_checkpoint
from shardmill.training.checkpoint.init_weights import InitWeights


class Lineage(NamedTuple):
    # The rows of its first training. A fine-tune is scored on them too, to compare with its base.
    seq_len: int
    packing: str = "concat"
    document_mask: bool = False
    trained_on: tuple[str, ...] = ()  # the fingerprints of shards, as a loader's state has them
    # It may have met data that has no val split, which in another form `trained_on` would miss.
    met_unsplit_data: bool = False


def lineage_of(name: str, weights: InitWeights) -> Lineage:
    """Read the past of a run, a checkpoint or a pretrained model, which holds `weights`."""
    if not is_run(name):
        exported = upgrade(weights.base["config"] if weights.base else {})
        rows = exported.scoring_rows(name, weights.max_seq_len)
        return Lineage(**vars(rows), met_unsplit_data=exported.is_export)
    state = open_checkpoint(name).state
    settings = state["settings"]
    if "lineage" in state:
        base = Lineage(**state["lineage"])
    elif settings.get("init"):
        base = Lineage(weights.max_seq_len)
    else:
        layout = settings.get("packing", "concat"), bool(settings.get("document_mask"))
        base = Lineage(weights.max_seq_len, *layout)
    own = saved_sources(state["loader"]) if settings.get("shards") else []
    used = [source.fingerprint for source in own if source.served or source.weight]
    return base._replace(
        trained_on=(*base.trained_on, *used),
        met_unsplit_data=base.met_unsplit_data or _has_unsplit_source(state),
    )


def _has_unsplit_source(state: dict[str, Any]) -> bool:
    """A source's checksum has a second part if it has a val split. Older runs do not say."""
    if "record" not in state:
        return "loader" in state
    return not all("-" in checksum for checksum in state["record"]["data_checksums"].values())
