"""The options of `shardmill report` and `shardmill.report`."""

from dataclasses import dataclass
from typing import Any

from shardmill.checks import as_path, as_path_or_dataset
from shardmill.errors import SettingError, named
from shardmill.option_groups import ShardOptions
from shardmill.options import REQUIRED, argument, option


@dataclass(frozen=True)
class ReportOptions(ShardOptions):
    """Write one HTML page on some datasets: their sizes, their columns, and what curate removed.

    The page needs no server or network. It quotes documents, including removed ones.
    """

    examples = ("shardmill report shards/web shards/clean --out report.html",)

    data: tuple[Any, ...] = argument(
        "a dataset or one shard, or the folder of a study. Datasets are shown side by side",
        metavar="DATA",
        check=as_path_or_dataset,
    )
    out: str = option(
        REQUIRED,
        "the page to write. It replaces only an earlier report",
        by_position=True,
        metavar="FILE.html",
        check=as_path,
    )
    json: bool = option(False, "also print the page's facts, as a JSON object", only="command")

    def check_conflicts(self) -> None:
        if not self.data:
            raise SettingError(f"give {named('data')} at least one dataset", "data")
