"""Works out a model's `Lineage`: the rows and the data that it has been trained on."""

from dataclasses import replace

from shardmill.loader.state import saved_sources
from shardmill.model.hf.export_state import upgrade
from shardmill.training.checkpoint.init_weights import InitWeights
from shardmill.training.checkpoint.state import CheckpointState, Lineage


def lineage_of(name: str, weights: InitWeights) -> Lineage:
    """Return the past of `weights`, which were opened from the run or the model `name`."""
    if weights.state is None:
        return _lineage_of_pretrained(name, weights)
    return _lineage_of_run(weights.state, weights.max_seq_len)


def _lineage_of_pretrained(name: str, weights: InitWeights) -> Lineage:
    """Only our own exports state their rows. They do not say what they were trained on."""
    exported = upgrade(weights.base["config"] if weights.base else {})
    rows = exported.scoring_rows(name, weights.max_seq_len)
    return Lineage(**vars(rows), met_unsplit_data=exported.is_export)


def _lineage_of_run(state: CheckpointState, max_seq_len: int) -> Lineage:
    """Add the run's own data to the lineage of the weights that it started from."""
    settings, record = state.settings, state.record
    if state.lineage:
        start = state.lineage
    elif settings.init:  # its base's rows are not known
        start = Lineage(max_seq_len)
    else:
        start = Lineage(max_seq_len, settings.packing or "concat", bool(settings.document_mask))
    sources = saved_sources(state.first_loader) if settings.shards else []
    used = [source.fingerprint for source in sources if source.served or source.weight]
    may_be_unsplit = record is None or any(map(record.lacks_val_split, record.data_checksums))
    return replace(
        start,
        trained_on=(*start.trained_on, *used),
        met_unsplit_data=start.met_unsplit_data or may_be_unsplit,
    )
