"""A TOML file of settings: one that a user wrote, or a run's own `settings.toml`.

A run's own ends with a `[record]` of what it was made from, and of which settings were defaults.
"""

import json
import textwrap
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

import shardmill
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.training.checkpoint.checksums import shape_fault
from shardmill.training.checkpoint.init_weights import digest_of
from shardmill.training.config.defaults import choose_learning
from shardmill.training.config.new_sources import inherit_schedule, is_same_mix, schedule_as_flag
from shardmill.training.config.options import NEEDS, OPTIMIZERS, SHAPE, OnResume, Settings, about
from shardmill.training.data.corpus import Corpus
from shardmill.training.data.opening import open_corpus

_RECORD_FIELDS = {"data_checksums": dict, "defaults": list | None}
# Together, these mark a run's own file that has no record.
_RESOLVED = {"lr", "betas", "weight_decay", "decay_all", "clip", "warmup", "final_lr", "curriculum"}
_OF_THE_MACHINE = {"compile", "parallel", "micro_batch_size", "activation_checkpointing"}
# The order in which the groups' defaults are chosen. Each may follow from any setting up to its
# own place. Rows follow from the model, and the model from the data.
_ORDER = {"data": 0, "model": 0, "length": 1, "learning": 2, "output": 3, "evaluation": 4}


def make_record(corpus: Corpus, init_digest: str | None) -> dict[str, Any]:
    record = {
        "shardmill_version": shardmill.__version__,
        "torch_version": str(torch.__version__),
        "data_checksums": dict(zip(corpus.locations, corpus.checksums(), strict=True)),
        "vocabulary_checksum": corpus.vocabulary,
        "init_checksum": init_digest,
    }
    return {key: value for key, value in record.items() if value}


def record_toml(
    record: dict[str, Any], settings: Settings, defaults: Collection[str] | None
) -> str:
    """Return the table that follows a run's settings. `defaults` is None if they are not known."""
    lines = ["", "[record]"]
    lines += [f"{key} = {json.dumps(v)}" for key, v in record.items() if key != "data_checksums"]
    if defaults is not None:
        noted = [
            _noted(name, value) for name, value in settings.given().items() if name in defaults
        ]
        words = ", ".join(map(json.dumps, noted))
        wrapped = textwrap.wrap(words, 96, break_on_hyphens=False, break_long_words=False)
        lines += ["defaults = [", *(f"    {line}" for line in wrapped), "]"]
    lines += ["", "[record.data_checksums]"]
    for location, checksum in record["data_checksums"].items():
        lines.append(f'{json.dumps(location, ensure_ascii=False)} = "{checksum}"')
    return "\n".join(lines) + "\n"


def add_file(given: Settings, path: str) -> set[str]:
    """Fill in from a file what is not given. Return which of those were a run's defaults.

    A default holds only while nothing that it followed from is changed.
    """
    base, record = _read(path, given)
    is_of_a_run = bool(record) or base.given().keys() >= _RESOLVED
    defaults = _defaults(base, record) if is_of_a_run else set()
    changed = _changes(given, base, record, path) if is_of_a_run else set()
    first = min((_order(name) for name in changed), default=len(_ORDER))
    dropped = {name for name in defaults if _order(name) >= first or name in _OF_THE_MACHINE}
    if changed & {"model", "init"}:
        dropped |= {"depth", *SHAPE}
    else:
        dropped -= {"optimizer"}  # it follows from the model alone
    for name, (other, values) in NEEDS.items():  # as a given --cooldown keeps its schedule
        if name in base.given().keys() - dropped and len(values) == 1:
            dropped -= {other}
    if given.optimizer not in (None, base.optimizer) and base.optimizer in OPTIMIZERS:
        kept = OPTIMIZERS[given.optimizer].more if given.optimizer in OPTIMIZERS else {}
        dropped |= OPTIMIZERS[base.optimizer].more.keys() - kept.keys()
    held = defaults - dropped - given.given().keys()
    given.set_defaults(**{name: v for name, v in base.given().items() if name not in dropped})
    if is_of_a_run and not record and base.head_lr_mult is None:  # it names no rates by role
        given.default_to_one_rate()
    return held


def _read(path: str, given: Settings) -> tuple[Settings, dict[str, Any]]:
    """Keys are flags without the dashes, and tables only group them."""
    try:
        tables = tomllib.loads(Path(path).read_text("utf-8-sig"))
        record, entries = tables.pop("record", {}), dict[str, Any]()
        if record and (fault := shape_fault(record, _RECORD_FIELDS)):
            raise SettingError(f"its [record] is damaged, as {fault}: restore or delete that table")
        for key, value in tables.items():
            is_group = isinstance(value, dict) and key.replace("-", "_") != "mix_schedule"
            entries |= value if is_group else {key: value}
        entries = {key.replace("-", "_"): value for key, value in entries.items()}
        base = Settings(**entries | {"mix_schedule": schedule_as_flag(entries)})
        inherit_schedule(given, base, path)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ShardmillError(f"{path} is not valid TOML: {error}") from None
    except SettingError as error:
        raise ShardmillError(f"{path}: {error}") from None
    return base, record


def _defaults(base: Settings, record: dict[str, Any]) -> set[str]:
    """Return the settings that the run chose. One that has since been edited is the user's."""
    values = base.given()
    if "defaults" in record:
        return {name for name in values if _noted(name, values[name]) in record["defaults"]}
    if not (base.steps and base.batch_size and base.seq_len):
        return set()
    # The file does not say, so each rate and schedule is held against what would be chosen.
    learning = {name for name in values if about(name)["group"] == "learning"}
    found = _OF_THE_MACHINE & values.keys()
    for unset in [learning - {"optimizer"}, *({name} for name in learning)]:
        trial = Settings(**{name: values[name] for name in values.keys() - unset})
        choose_learning(trial, values.get("width", 768), bool(base.init))
        found |= {name for name in unset if getattr(trial, name) == values[name]}
    return found


def _changes(given: Settings, base: Settings, record: dict[str, Any], path: str) -> set[str]:
    """Return the settings that are given otherwise. Refuse files that have changed unasked."""
    values = base.given()
    own = given.given(OnResume.FIXED, OnResume.ADJUSTABLE, OnResume.COSMETIC)
    changed = {name for name, value in own.items() if value != values.get(name)}
    init = None if given.model else given.init or base.init
    if digest := init and record.get("init_checksum") and digest_of(str(Path(init).resolve())):
        if digest == record["init_checksum"]:
            changed.discard("init")
        elif given.init:
            changed.add("init")
        else:
            raise ShardmillError(_refusal(path, f"the weights of {init}", named("init")))
    if not record:
        return changed

    merged = Settings(**given.given())
    merged.set_defaults(**values)
    corpus, recorded = open_corpus(merged), record["data_checksums"]
    checksums, kind = corpus.checksums(), "shards" if merged.shards else "text"
    is_unasked = not given.shards and not given.text
    for location, checksum in zip(corpus.locations, checksums, strict=True):
        if is_unasked and recorded.get(location, checksum) != checksum:
            raise ShardmillError(_refusal(path, f"the contents of {location}", f"--{kind}"))
    is_same_data = set(checksums) == set(recorded.values())
    if is_same_data and corpus.vocabulary != record.get("vocabulary_checksum"):
        if is_unasked and not own.keys() & {"tokenizer", "init", "model"}:
            raise ShardmillError(_refusal(path, "the tokens of its vocabulary", named("tokenizer")))
        is_same_data = False
    if is_same_data and (is_unasked or is_same_mix(given, base)):
        return changed - {kind, "tokenizer"}
    return changed | {kind}


def _refusal(path: str, what: str, flag: str) -> str:
    return (
        f"{what} have changed since {path} was written, so it would not repeat its run. "
        f"Restore them, or give {flag} again to use them as they are now"
    )


def _order(name: str) -> int:
    return _ORDER.get(about(name)["group"], len(_ORDER))


def _noted(name: str, value: Any) -> str:
    return f"{name}={value}".replace(" ", "")
