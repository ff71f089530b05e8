"""Settings from the command line and from TOML files, and back to TOML."""

import argparse
import difflib
import json
import math
import textwrap
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from shardmill.cli.command import Parser, count
from shardmill.errors import ShardmillError
from shardmill.io.console import say
from shardmill.model.config import PRESETS
from shardmill.training.config import EXCLUSIVE, Settings, flag, override

_SETTINGS = {setting.name: setting for setting in fields(Settings)}


def parse_command(arguments: Sequence[str] | None = None) -> tuple[Settings, Path | None, bool]:
    """The settings that were given, the run's folder if one was named, and --dry-run."""
    parser = Parser(
        "python -m train",
        "Train a GPT. `--shards shards/` is enough, and the same command resumes.",
        textwrap.fill("presets: " + ", ".join(PRESETS), 78, break_on_hyphens=False),
    )
    parser.usage = "%(prog)s (--shards DIR[:WEIGHT]... | --text SOURCE[:WEIGHT]...) [options]"
    parser.add_argument("--out", type=Path, metavar="RUN", help="the run's folder (under runs/)")
    parser.add_argument("--config", type=Path, metavar="TOML", help="settings; flags override it")
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and stop")
    groups: dict[str, Any] = {}
    for name, setting in _SETTINGS.items():
        title = setting.metadata["group"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        groups[title].add_argument(flag(name), help=setting.metadata["help"], **_options(setting))
    values = vars(parser.parse_args(arguments))
    out, config, dry_run = values.pop("out"), values.pop("config"), values.pop("dry_run")
    settings = _checked(Settings.from_json(values))
    return override(read_toml(config), settings) if config else settings, out, dry_run


def read_toml(path: Path) -> Settings:
    """Keys are flags without the dashes. Tables only group them."""
    try:
        document = tomllib.loads(path.read_text("utf-8"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ShardmillError(f"{path} is not valid TOML: {error}") from None
    entries: dict[str, Any] = {}
    for key, value in document.items():
        entries |= value if isinstance(value, dict) else {key: value}
    values = {}
    for key, value in entries.items():
        name = key.replace("-", "_")
        if name not in _SETTINGS:
            close = difflib.get_close_matches(name, _SETTINGS, n=1)
            advice = f"did you mean {close[0]}?" if close else "see python -m train --help"
            raise ShardmillError(f"{path}: {key} is not a setting: {advice}")
        try:
            values[name] = _from_toml(_SETTINGS[name], value)
        except argparse.ArgumentTypeError as error:
            raise ShardmillError(f"{path}: {key}: {error}") from None
    return _checked(Settings(**values))


def to_toml(settings: Settings) -> str:
    lines, group = [], None
    for name, value in settings.given().items():
        if (title := _SETTINGS[name].metadata["group"]) != group:
            lines.append(f"\n[{title}]")
            group = title
        lines.append(f"{name} = {json.dumps(value, ensure_ascii=False)}")  # also valid as TOML
    return "\n".join(lines).lstrip() + "\n"


def _options(setting: Field) -> dict[str, Any]:
    if setting.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(setting.type) is Literal:
        return {"choices": get_args(setting.type)}
    metavar = {int: "N", float: "X"}.get(setting.type)  # type: ignore[arg-type]
    options = {"type": _parser_of(setting), "metavar": setting.metadata.get("metavar", metavar)}
    if get_origin(setting.type) is tuple:
        options |= {"nargs": "+", "action": "extend"}
    return options


def _parser_of(setting: Field) -> Callable[[str], Any]:
    kind = get_args(setting.type)[0] if get_origin(setting.type) is tuple else setting.type
    least, below = setting.metadata.get("least"), setting.metadata.get("below", math.inf)
    if kind is str:
        return str
    if kind is int and least is None:
        return count

    def number(text: str) -> float:
        try:
            value = int(text) if kind is int else float(text)
        except ValueError:
            value = math.nan
        if not (0 < value < below or value == least):
            noun = "a whole number" if kind is int else "a number"
            lower = "above 0" if least is None else "of 0 or more"
            upper = f" and below {below}" if below < math.inf else ""
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} {lower}{upper}")
        return value

    return number


def _from_toml(setting: Field, value: Any) -> Any:
    if setting.type is bool:
        if not isinstance(value, bool):
            raise argparse.ArgumentTypeError(f"{value!r} is not true or false")
        return value
    if get_origin(setting.type) is Literal:
        if value not in (choices := get_args(setting.type)):
            raise argparse.ArgumentTypeError(f"{value!r} is not one of {', '.join(choices)}")
        return value
    parse = _parser_of(setting)
    if get_origin(setting.type) is tuple:
        return tuple(parse(str(item)) for item in (value if isinstance(value, list) else [value]))
    return parse(str(value))


def _checked(settings: Settings) -> Settings:
    for names in EXCLUSIVE:
        if len(clash := [flag(name) for name in names if name in settings.given()]) > 1:
            raise ShardmillError(f"{' and '.join(clash)} exclude each other: give one")
    if settings.model is not None and settings.model not in PRESETS:
        raise ShardmillError(
            f"--model {settings.model} is not a preset ({', '.join(PRESETS)}). "
            "For trained weights, use --init"
        )
    if settings.betas is not None and len(settings.betas) != 2:
        raise ShardmillError("--betas takes two numbers, such as 0.9 0.95")
    return settings


def main(prog: str, arguments: Sequence[str]) -> int:
    given, folder, dry_run = parse_command(arguments)

    from shardmill.model.device import pick_device
    from shardmill.training.distributed import join_ranks
    from shardmill.training.loop import train
    from shardmill.training.plan import describe, make_plan

    with join_ranks(pick_device(given.device or "auto", given.precision or "auto")) as ranks:
        plan = make_plan(given, folder, ranks)
        if ranks.leads:
            (print if dry_run else say)(describe(plan))
        return 0 if dry_run else train(plan)
