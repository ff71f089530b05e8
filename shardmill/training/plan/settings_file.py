"""Reads the TOML file of --config: one that a user wrote, or a run's own settings.toml.

A run's own file has all its settings, and a `[record]` of which were defaults. A default holds
only as long as nothing that it followed from is changed. So `--config RUN/settings.toml --init X`
gets a fine-tune's learning rate, and not the old run's.
"""

import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from shardmill.errors import SettingError, ShardmillError, named
from shardmill.training.checkpoint.checksums import type_fault
from shardmill.training.checkpoint.init_weights import weights_checksum
from shardmill.training.checkpoint.run_folder import noted_default
from shardmill.training.checkpoint.state import InputRecord
from shardmill.training.checkpoint.state_json import one_rate_settings
from shardmill.training.config.options import Known, Settings, keywords_of
from shardmill.training.config.sections import SETTINGS, SHAPE
from shardmill.training.data.opening import open_corpus
from shardmill.training.plan.learning import choose_learning
from shardmill.training.plan.mix import inherit_schedule, is_same_mix
from shardmill.training.plan.resume import KEPT

_RECORD_FIELDS = {"data_checksums": dict, "defaults": list | None}
_MACHINE_DEFAULTS = {"compile", "parallel", "micro_batch_size", "activation_checkpointing"}
# The order in which the tables' defaults are chosen. Each may follow from any setting up to its own
# place. The rows follow from the model, and the model from the data, so those two share one.
_ORDER = {"data": 0, "model": 0, "length": 1, "learning": 2, "output": 3, "evaluation": 4}


class SettingsFile(NamedTuple):
    settings: Settings
    record: InputRecord | None
    is_of_a_run: bool
    defaults: set[str]  # the settings that its run chose, and that nobody has edited since
    has_one_rate: bool = False  # its run gave all parameters one rate and one weight decay


def add_file(typed: Settings, path: str) -> Known:
    """Fill in from the file what is not given."""
    try:
        file = _read(path)
        typed = inherit_schedule(typed, file.settings, path)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ShardmillError(f"{path} is not valid TOML: {error}") from None
    except SettingError as error:
        raise ShardmillError(f"{path}: {error}") from None

    changed = _changes(typed, file, path) if file.is_of_a_run else set()
    dropped = _outdated_defaults(file, changed) | _of_another_optimizer(typed, file.settings)
    settings = typed.filled_from(file.settings.without(dropped).values())
    if file.is_of_a_run and file.settings.sampled_softmax is None:  # it is from before format 4
        settings = settings.filled_from({"sampled_softmax": False})
    if file.has_one_rate:
        settings = settings.filled_from(one_rate_settings(settings.values()))
    still_defaults = file.defaults - dropped - typed.values().keys()
    return Known(settings, frozenset(settings.values().keys() - still_defaults))


def _read(path: str) -> SettingsFile:
    tables = tomllib.loads(Path(path).read_text("utf-8-sig"))
    record = tables.pop("record", {})
    if record and (fault := type_fault(record, _RECORD_FIELDS)):
        raise SettingError(f"its [record] is damaged, as {fault}: restore or delete that table")
    settings = Settings.from_keywords(keywords_of(tables))

    if "defaults" not in record:
        return _upgrade(settings, InputRecord.from_stored(record) if record else None)
    values = settings.to_stored()
    defaults = {name for name in values if noted_default(name, values[name]) in record["defaults"]}
    return SettingsFile(settings, InputRecord.from_stored(record), True, defaults)


def _upgrade(settings: Settings, record: InputRecord | None) -> SettingsFile:
    """Read a file that lists no defaults. It is a user's, or that of a run in an earlier format."""
    # Without a record, these together mark a run's own file.
    marks = {"lr", "betas", "weight_decay", "decay_all", "clip", "warmup", "final_lr", "curriculum"}
    values = settings.values()
    if not record and not values.keys() >= marks:
        return SettingsFile(settings, None, is_of_a_run=False, defaults=set())

    # A setting of the optimizer counts as a default if it is what would be chosen without it.
    defaults: set[str] = set()
    if settings.steps and settings.batch_size and settings.seq_len:
        defaults = _MACHINE_DEFAULTS & values.keys()
        learning = {name for name in values if SETTINGS[name].table == "learning"}
        for unset in [learning - {"optimizer"}, *({name} for name in learning)]:
            optimizer, schedule = choose_learning(
                settings.without(unset),
                preset=settings.model,
                width=settings.width or 768,
                tokens_per_step=settings.batch_size * settings.seq_len,
                steps=settings.steps,
                is_pretrained=bool(settings.init),
            )
            chosen = asdict(schedule) | (asdict(optimizer) if optimizer else {})
            defaults |= {name for name in unset if chosen.get(name) == values[name]}
    has_one_rate = not record and settings.head_lr_mult is None
    return SettingsFile(settings, record, True, defaults, has_one_rate)


def _outdated_defaults(file: SettingsFile, changed: set[str]) -> set[str]:
    """Return the file's settings that must be chosen again, after these changes."""
    first = min(map(_order, changed), default=len(_ORDER))
    dropped = {name for name in file.defaults if _order(name) >= first or name in _MACHINE_DEFAULTS}
    if changed & {"model", "init"}:
        dropped |= {"depth", *SHAPE}
    else:
        dropped.discard("optimizer")  # it follows from the model alone
    # A setting that stays keeps the one value that it needs, as --cooldown keeps its schedule.
    for name in file.settings.values().keys() - dropped:
        for other, allowed in SETTINGS[name].only_if.items():
            if len(allowed) == 1:
                dropped.discard(other)
    return dropped


def _of_another_optimizer(typed: Settings, base: Settings) -> set[str]:
    """Return the settings that are for the file's optimizer, and not for the given one."""
    names = set()
    for name in base.values():
        optimizers = SETTINGS[name].only_if.get("optimizer", [])
        if base.optimizer in optimizers and typed.optimizer not in (None, *optimizers):
            names.add(name)
    return names


def _changes(typed: Settings, file: SettingsFile, path: str) -> set[str]:
    """Return the given settings that differ from the file's.

    Data and weights are compared by their contents. Those that have changed without being given
    again are refused.
    """
    base, record = file.settings, file.record
    before = base.to_stored()
    changed = {name for name, value in typed.to_stored(*KEPT).items() if value != before.get(name)}
    if record is None:
        return changed

    init = None if typed.model else typed.init or base.init
    if init and record.init_checksum and (checksum := weights_checksum(str(Path(init).resolve()))):
        if checksum == record.init_checksum:
            changed.discard("init")
        elif typed.init:
            changed.add("init")
        else:
            raise _refusal(path, f"the weights of {init}", "init")

    merged = typed.filled_from(base.values())
    corpus, kind = open_corpus(merged), merged.source_kind
    checksums = corpus.checksums()
    for location, checksum in zip(corpus.locations, checksums, strict=True):
        if not typed.sources and record.data_checksums.get(location, checksum) != checksum:
            raise _refusal(path, f"the contents of {location}", kind)
    is_same_data = set(checksums) == set(record.data_checksums.values())
    if is_same_data and corpus.vocabulary != record.vocabulary_checksum:
        if not (typed.sources or typed.tokenizer or typed.init or typed.model):
            raise _refusal(path, "the tokens of its vocabulary", "tokenizer")
        is_same_data = False
    if is_same_data and (not typed.sources or is_same_mix(typed, base)):
        return changed - {kind, "tokenizer"}
    return changed | {kind}


def _refusal(path: str, what: str, setting: str) -> ShardmillError:
    return ShardmillError(
        f"{what} have changed since {path} was written, so it would not repeat its run. "
        f"Restore them, or give {named(setting)} again to use them as they are now"
    )


def _order(name: str) -> int:
    return _ORDER.get(SETTINGS[name].table, len(_ORDER))
