"""Prints notes and progress on stderr, and formats numbers for people to read."""

import functools
import sys
import time
from itertools import chain
from typing import Self

from shardmill.errors import in_command
from shardmill.urls import redact

# The spaces and joiners that a page shows as they are, though Python does not call them printable.
KEPT_IN_HTML = "\n\r\t\xa0\xad\u2002\u2003\u2009\u200c\u200d\u202f\u3000"

_SECONDS_BETWEEN_PLAIN_LINES = 10


def short(number: float) -> str:
    """Round to three digits: 56,326,143 becomes 56.3M."""
    for suffix in ("", "K", "M", "B"):
        if abs(number) < 999.5:
            return f"{number:.3g}{suffix}"
        number /= 1000
    return f"{number:.3g}T"


def byte_size(number: float) -> str:
    """Round a number of bytes to three digits: 156 MB."""
    for unit in ("B", "kB", "MB", "GB"):
        if number < 999.5:
            return f"{number:.3g} {unit}"
        number /= 1000
    return f"{number:,.1f} TB"


def duration(seconds: float) -> str:
    """Round a time to two digits: 40 s, 12 min or 3.5 h."""
    if seconds < 99.5:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 99.5 * 60:
        return f"{seconds / 60:.2g} min"
    return f"{seconds / 3600:.2g} h" if seconds < 99.5 * 3600 else f"{seconds / 86400:,.0f} days"


def plural(number: int, noun: str) -> str:
    """Write a count with its noun: "1 shard", or "1,200 shards"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_epochs(epochs: float) -> str:
    """Write a number of passes over some data: "1 epoch", or "0.25 epochs"."""
    return "1 epoch" if (number := f"{epochs:.3g}") == "1" else f"{number} epochs"


def brief(value: object, length: int = 100) -> str:
    """Write any value briefly: round a fraction, and cut a text after `length` characters."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    text = str(value)
    return text if len(text) <= length else f"{text[:length]}..."


def side_by_side(names: list[str], tables: list[dict[str, list[str]]]) -> str:
    """Lay out tables one below another, with a column for each name.

    A table maps each row's label to its cells. All tables get the same column widths.
    """
    sections = [[[label, *cells] for label, cells in table.items()] for table in tables] or [[]]
    sections[0].insert(0, ["", *names])
    widths = [max(map(len, column)) for column in zip(*chain(*sections), strict=True)]

    def line(row: list[str]) -> str:
        return "  ".join(map(str.ljust, row, widths)).rstrip()

    return printable("\n\n".join("\n".join(map(line, rows)) for rows in sections))


def printable(text: str, keep: str = "\n\t") -> str:
    """Escape control characters, so that a document cannot act on the terminal."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def say(message: str, *, has_data: bool = False) -> None:
    """Print a note on stderr, above the progress bar if there is one.

    URLs lose their secrets, unless the note `has_data`: documents and samples stay exact.
    """
    message = printable(message if has_data else redact(message))
    if "tqdm" in sys.modules and sys.stderr.isatty():
        sys.modules["tqdm"].tqdm.write(message, file=sys.stderr)
    else:
        print(message, file=sys.stderr, flush=True)


def report(summary: str, *, has_data: bool = False) -> None:
    """Print a summary of finished work: on stdout for a command, on stderr for a Python call."""
    if in_command():
        print(printable(summary if has_data else redact(summary)))
    else:
        say(summary, has_data=has_data)


@functools.cache
def say_once(message: str) -> None:
    """Print a note, unless this process has printed the same one."""
    say(message)


class Progress:
    """Shows the rate and the time left, as a bar on a terminal or else as a line now and then."""

    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done = self._done_at_start = done
        self._started = self._printed = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                desc=label, total=total, initial=done, unit=unit, unit_scale=True, leave=False
            )

    def advance(self, amount: int, note: str = "") -> None:
        self._done += amount
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(amount)
        elif now - self._printed >= _SECONDS_BETWEEN_PLAIN_LINES:
            self._printed = now
            say(self._plain_line(now) + (f", {note}" if note else ""))

    def _plain_line(self, now: float) -> str:
        def amount(number: float) -> str:
            unit = self._unit.removesuffix("s") if number == 1 else self._unit
            return byte_size(number) if unit == "B" else f"{short(number)} {unit}"

        rate = (self._done - self._done_at_start) / (now - self._started)
        line = f"{self._label}: {amount(self._done)}, {amount(rate)}/s"
        if self._total and rate:
            minutes, seconds = divmod(int(max(self._total - self._done, 0) / rate), 60)
            left = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
            line += f", {min(self._done / self._total, 1):.0%} done, {left} left"
        return line

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
