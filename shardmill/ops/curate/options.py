"""The options of `shardmill curate` and `shardmill.curate`. Each stage adds its own to these."""

from dataclasses import dataclass, make_dataclass
from typing import Any

from shardmill.checks import as_path
from shardmill.errors import SettingError, named
from shardmill.ops.curate.stages import STAGES
from shardmill.option_groups import JobOptions, ShardOptions
from shardmill.options import argument, option
from shardmill.sources import parse_sources

# This class inherits the options of every stage, such as `dedup`. They are declared in
# stages/options.py, or in a rule's own file. Two stages may share a class, which is listed once.
_bases = dict.fromkeys(spec.options_type() for spec in STAGES if spec.options)
StageOptions: Any = make_dataclass("StageOptions", [], bases=tuple(_bases), frozen=True)


@dataclass(frozen=True)
class CurateOptions(StageOptions, ShardOptions, JobOptions):
    """Filter, deduplicate, decontaminate, mix and shuffle shards into a new dataset, in that order.

    All of this applies to train. Val is kept whole, and its exact copies in train are always
    removed. After an interruption, the same command resumes.
    """

    usage = "SRC[:WEIGHT]... --out DIR [options]"
    examples = (
        "shardmill curate shards/web --out shards/clean --dedup near --decontaminate lambada.jsonl",
        "shardmill curate shards/web:0.9 shards/code:0.1 --out shards/mix --max-tokens 1B",
    )

    sources: Any = argument(
        "datasets, or single shards. Several are merged, or with weights mixed: "
        "a weight is a source's share of the train tokens",
        metavar="SRC",
        several="words",
        check=parse_sources,
    )
    out: str | None = option(
        None,
        "a folder or an s3:// URL; only a dry run needs none",
        by_position=True,
        group="output",
        metavar="DIR",
        check=as_path,
    )
    shuffle: bool = option(False, "put the train documents in a random order", group="output")
    shard_size: int | None = option(
        None, "tokens in a shard (default: as in the first source)", group="output"
    )
    dry_run: bool = option(
        False, "print the counts and a few examples, and write nothing", group="output"
    )

    def check_conflicts(self) -> None:
        if not self.out and not self.dry_run:
            raise SettingError(f"give {named('out')} a folder", "out")
        if not self.out and self.ray:
            raise SettingError(f"give {named('out')} a folder, which the nodes share", "out")
        bare = [source.name for source in self.sources if source.weight is None]
        if 0 < len(bare) < len(self.sources):  # `parse_sources` allows `old:0 new`
            message = f"{bare[0]} has no weight: give one to every source, or to none"
            raise SettingError(message, "sources")
        for spec in STAGES:
            spec.own_options(self)  # making them checks them
