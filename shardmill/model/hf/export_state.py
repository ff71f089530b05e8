"""What an export records about itself, in keys of config.json that transformers ignores."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shardmill.errors import ShardmillError
from shardmill.options import Options
from shardmill.storage.checksums import file_checksum

FORMAT_VERSION = 2
_VERSION, _CHAT, _REACH = "shardmill_export", "shardmill_chat", "shardmill_reach"
_ROWS, _CHECKSUM = "shardmill_rows", "shardmill_checksum"
EXPORT_KEYS = (_VERSION, _CHAT, _REACH, _ROWS, _CHECKSUM)


@dataclass(frozen=True)
class ScoringRows(Options):
    """How `evaluate` arranges held-out tokens into rows for a model."""

    seq_len: int
    packing: Literal["concat", "best-fit", "one-per-row"] = "concat"
    document_mask: bool = False


@dataclass(frozen=True)
class ExportState:
    """Our keys in a config.json. The defaults describe a model that shardmill did not export."""

    is_export: bool = False
    is_chat: bool = False  # it was trained on conversations
    max_seq_len: int | None = None  # its longest training row, if that is not its context length
    rows: Mapping[str, Any] | None = None  # the fields of a `ScoringRows`, if not the defaults
    checksum: str | None = None  # of model.safetensors

    # These are not stored. `upgrade` sets them for an older format.
    has_base_names: bool = True  # its tensors are named, and fused or not, as its base's were
    marker_file: str | None = None  # a file that identifies an export which has no checksum

    def write_to(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return `config` with this state in place of any earlier one. Empty keys are left out."""
        stored = {
            _VERSION: FORMAT_VERSION,
            _CHAT: self.is_chat,
            _REACH: self.max_seq_len,
            _ROWS: self.rows,
            _CHECKSUM: self.checksum,
        }
        others = {key: value for key, value in config.items() if key not in stored}
        return others | {key: value for key, value in stored.items() if value}

    def scoring_rows(self, name: str, default_seq_len: int) -> ScoringRows:
        """Return the rows that the model called `name` is scored on."""
        try:
            return ScoringRows(**{"seq_len": default_seq_len, **(self.rows or {})})
        except (TypeError, ValueError):
            raise ShardmillError(f"the {_ROWS} in {name}'s config.json is damaged") from None

    def matches_weights(self, folder: Path) -> bool:
        """Whether the weights in `folder` are the ones that were exported with this state.

        The keys alone do not tell, since `save_pretrained` copies them to a model that someone
        has trained further.
        """
        if self.marker_file:
            return (folder / self.marker_file).exists()
        files = folder.glob("*.safetensors")
        return self.is_export and all(file_checksum(file) == self.checksum for file in files)


def upgrade(config: Mapping[str, Any]) -> ExportState:
    """Read the state from the contents of a config.json, in any version of the format."""
    reach = config.get(_REACH)
    is_version_1 = config.get(_VERSION) == 1
    return ExportState(
        is_export=_VERSION in config,
        is_chat=bool(config.get(_CHAT)),
        max_seq_len=reach if isinstance(reach, int) and reach > 0 else None,
        rows=config.get(_ROWS),
        checksum=config.get(_CHECKSUM),
        # Version 1 always stored experts fused, had no checksum, and wrote a vocabulary.json.
        has_base_names=not is_version_1,
        marker_file="vocabulary.json" if is_version_1 else None,
    )
