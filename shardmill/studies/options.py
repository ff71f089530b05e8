"""The options of `ablate` and `tune-mix`: their own, and the settings of `train`."""

import tomllib
from dataclasses import Field, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from shardmill.checks import as_local_path
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.options import REQUIRED, option
from shardmill.sources import parse_named
from shardmill.training.config.options import Settings, keywords_of, optional, or_object
from shardmill.training.config.sections import SETTINGS
from shardmill.training.config.setting import as_shards

# The settings of train that a study cannot take, each with the reason.
NOT_IN_A_STUDY = {
    "text": "arms are shards, so run `shardmill prep` first",
    "chat": "arms are shards, so give it to `shardmill prep`",
    "eval_every": "its tasks are scored at the end of each run",
    "parallel": "each run has one GPU, or some cores",
}
DEFAULT_SEEDS = 3


def _redeclared(name: str, help: str) -> Any:
    return optional(name, replace(SETTINGS[name], help=help, group=""))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class StudyOptions(Settings):
    """What both commands take."""

    borrowed: ClassVar = {"chat_template": "prep"}
    positional: ClassVar[str]  # the name of the option that is given by position
    hidden: ClassVar[tuple[str, ...]] = tuple(NOT_IN_A_STUDY)

    out: Path = option(REQUIRED, "the study's folder. The same command carries on", metavar="DIR")
    val_set: Any = _redeclared(
        "val_set", "the held-out sets to judge by: shards, or anything that prep reads"
    )
    seeds: int | None = option(
        None, f"train each arm with this many seeds, from --seed on (default: {DEFAULT_SEEDS})"
    )
    workers: int | None = option(
        None, "how many runs train at once (default: one for each GPU, or else for each core)"
    )
    ray: str | None = option(None, "run on this Ray cluster: HOST:PORT, or auto", metavar="ADDRESS")
    config: str | None = option(
        None,
        "read arms and settings from this file. Settings given here override it",
        metavar="TOML",
        check=as_local_path,
    )
    dry_run: bool = option(False, "print the plan and its cost, and stop")
    json: bool = option(False, "print the results as one JSON object", only="command")

    shards: Any = _redeclared("shards", "the data of arms that have only settings of their own")
    epochs: float | None = optional(
        "epochs", replace(SETTINGS["epochs"], help="or this many passes over the smallest arm")
    )
    model: Any = or_object("model")
    optimizer: Any = or_object("optimizer")

    def __init__(self, *given: Any, **values: Any) -> None:
        super().__init__(**dict(zip([self.positional], given, strict=False)), **values)

    def check_conflicts(self) -> None:
        super().check_conflicts()
        refuse_settings_of_one_run(self)

    @classmethod
    def declared(cls) -> dict[str, Field[Any]]:
        """List the study's own options first, and train's in their usual order."""
        by_name = super().declared()
        own = [name for name in by_name if name not in SETTINGS]
        names = (cls.positional, "val_set", *own, *SETTINGS)
        return {name: by_name[name] for name in names if name not in cls.hidden}

    def with_file(self) -> Self:
        """Fill in from the TOML file what is not given. Its paths are from the working folder."""
        if self.config is None:
            return self
        try:
            tables = tomllib.loads(Path(self.config).read_text("utf-8-sig"))
            if tables.pop("record", None):  # a run's settings.toml, whose machine may be another
                tables.pop("machine", None)
            own = {self.positional: tables.pop(self.positional, None), "out": self.out}
            keywords = keywords_of(tables)
            file = self.from_keywords(keywords | own)
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise ShardmillError(f"{self.config} is not valid TOML: {error}") from None
        except SettingError as error:
            raise ShardmillError(f"{self.config}: {error}") from None
        unset = [name for name in {*keywords, *own} - SETTINGS.keys() if not getattr(self, name)]
        filled = self.filled_from(file.values())
        filled = filled.replaced(**{name: getattr(file, name) for name in unset})
        if isinstance(arms := getattr(file, "arms", None), dict):  # given arms add to the file's
            return filled.replaced(arms=arms | filled.arms)
        return filled


def refuse_settings_of_one_run(settings: Settings) -> None:
    for name, reason in NOT_IN_A_STUDY.items():
        if getattr(settings, name):
            raise SettingError(f"a study has no {named(name)}: {reason}", name)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class AblateOptions(StudyOptions):
    """Find out which data is better. Train each arm with several seeds, and score all alike.

    Train's settings apply to all arms. Those that are not given are chosen once for all.
    """

    usage = "NAME=DATA[:WEIGHT][,DATA:WEIGHT]... --val-set NAME=DATA... --out DIR [options]"
    examples = (
        "shardmill ablate raw=shards/raw clean=shards/clean --val-set wiki=wiki.jsonl --out study",
        "shardmill ablate web=shards/web more=shards/web:7,shards/math:3 --init runs/base \\",
        "    --val-set math=problems.jsonl --tokens 50M --out runs/math",
    )
    positional = "arms"

    arms: Any = option(
        None,
        "each arm's name, and its dataset or mix. The others are compared with the first",
        by_position=True,
        is_argument=True,
        several="words",
        metavar="NAME=DATA",
        check=parse_named,
    )


@dataclass(frozen=True, init=False, repr=False, eq=False)
class TuneMixOptions(StudyOptions):
    """Propose weights for some sources from small trials, and check them against the natural mix.

    Train's settings apply to all trials. The aim is the lowest mean score on the held-out sets.
    """

    usage = "DATA... --val-set NAME=DATA... --out DIR [options]"
    examples = (
        "shardmill tune-mix shards/web shards/code shards/math --val-set qa=qa.jsonl \\",
        "    --tokens 20M --target-tokens 10B --out runs/mix",
    )
    positional = "data"
    hidden = (*NOT_IN_A_STUDY, "shards", "mix_schedule")

    data: Any = option(
        None,
        "the datasets to mix",
        by_position=True,
        is_argument=True,
        several="words",
        metavar="DATA",
        check=as_shards,
    )
    trials: int | None = option(None, "how many mixes to try (default: five for each source)")
    target_tokens: int | None = option(
        None, "the length of the run that the mix is for (default: that of a trial)"
    )
    max_epochs: float | None = option(
        None, "the most passes over a source in that run (default: 4)"
    )

    def check_conflicts(self) -> None:
        super().check_conflicts()
        weighted = any(source.weight is not None for source in self.data or ())
        if weighted or self.shards or self.mix_schedule:
            problem = "chooses the weights itself: give only the datasets"
            raise SettingError(f"tune-mix {problem}, as {named('data')}", "data")
