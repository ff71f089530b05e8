"""`shardmill train`. Its flags follow from the settings."""

import argparse
import functools
import textwrap
from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

from shardmill.cli.command import Parser
from shardmill.errors import flag
from shardmill.model.config import PRESETS
from shardmill.options import type_of
from shardmill.training.config.options import SETTINGS, Settings, about


def main(prog: str, arguments: Sequence[str]) -> None:
    parser = Parser(
        prog,
        "Train a GPT. `--shards shards/` is enough, and the same command resumes.",
        textwrap.fill("presets: " + ", ".join(PRESETS), 78, break_on_hyphens=False),
    )
    parser.usage = "%(prog)s (--shards DIR[:WEIGHT]... | --text SOURCE[:WEIGHT]...) [options]"
    parser.add_argument("--out", metavar="RUN", help="the run's folder (under runs/)")
    parser.add_argument("--config", metavar="TOML", help="settings; flags override it")
    about_resume = "go on from another run's checkpoint, in a new --out"
    parser.add_argument("--resume-from", metavar="CHECKPOINT", help=about_resume)
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and stop")
    add_group = functools.cache(parser.add_argument_group)  # one for each title
    for name in SETTINGS:
        facts = about(name)
        text = facts["help"].replace("%", "%%")
        add_group(facts["group"]).add_argument(flag(name), help=text, **_form(name))
    keywords = vars(parser.parse_args(arguments))
    Settings(**{name: keywords[name] for name in SETTINGS})  # fail before the wait for torch

    from shardmill.runs.train import train

    train(**keywords)


def _form(name: str) -> dict[str, Any]:
    kind = type_of(SETTINGS[name])
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    several = {"nargs": "+", "action": "extend"} if get_origin(kind) is tuple else {}
    return {"metavar": about(name)["metavar"] or {int: "N", float: "X"}.get(kind), **several}
