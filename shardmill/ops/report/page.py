"""Renders a report's facts as HTML. No value can act as markup, or reorder the text around it."""

import base64
import os
from collections import Counter
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from shardmill import console
from shardmill.ops.inspect.info import Info, rows_of
from shardmill.ops.report.distributions import Bin
from shardmill.runs.study_results import COLUMNS

SIGNATURE = b"<!doctype html>\n<!-- shardmill report -->\n"  # every page begins so

_LONGEST_VALUE = 1000  # characters


def render(report: Any) -> bytes:
    template, datasets = _environment().get_template("page.html"), report.datasets
    page = template.render(
        report=report,
        names=_names(datasets),
        length_bins=_length_bins(datasets),
        rows_of=rows_of,
        headings=COLUMNS,
    )
    return SIGNATURE + page.encode()


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = (
        console.brief,
        console.byte_size,
        console.plural,
        console.short,
        count,
        percent,
        png_url,
    )
    environment.filters.update({each.__name__: each for each in formats})
    return environment


def count(number: int) -> str:
    return f"{number:,}"


def percent(part: float, whole: float) -> str:
    """Write a share, and never round one that is not zero to zero."""
    share = part / whole if whole else 0
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def png_url(image: bytes) -> Markup:
    """Return an address that holds the whole image, so that the page stays one file."""
    return Markup("data:image/png;base64,{}").format(base64.b64encode(image).decode())


def _visible(value: Any) -> Any:
    """Shorten a text, and spell out its control characters. Jinja then escapes its markup."""
    if type(value) is not str:  # a macro's HTML is of a subclass
        return value
    return console.printable(console.brief(value, _LONGEST_VALUE), keep=console.KEPT_IN_HTML)


def _names(datasets: list[Info]) -> list[str]:
    """Call each dataset by the last part of its path, unless two would then have one name."""
    names = [os.path.basename(each.path) for each in datasets]
    return names if len(set(names)) == len(names) else [each.path for each in datasets]


def _length_bins(datasets: list[Info]) -> list[Bin]:
    """Put the datasets' histograms of lengths on one axis."""
    counts = [Counter({bar["from"]: bar["documents"] for bar in d.histogram}) for d in datasets]
    bits = [start.bit_length() for each in counts for start in each]
    starts = [2**bit // 2 for bit in range(min(bits, default=0), max(bits, default=-1) + 1)]
    return [Bin(f"{start:,}", [each[start] for each in counts]) for start in starts]
