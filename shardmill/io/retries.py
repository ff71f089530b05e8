"""Trying again after a failure that may pass, a bounded number of times."""

import re
from collections.abc import Callable, Mapping
from time import sleep
from typing import TypeVar

from shardmill.errors import ShardmillError
from shardmill.io.console import say, say_once

T = TypeVar("T")

PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 524)
_WAITS = (0, 0, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30)  # seconds before each retry
_FIRST_CONTACT_RETRIES = 5  # a mistyped host should not take a minute to report
_LONGEST_WAIT = 300  # the Hub counts requests in windows of five minutes
_WAIT_WORTH_A_NOTE = 4
_HUB_ADVICE = "The Hub limits requests, and allows more with a token: set HF_TOKEN"


class Transient(Exception):
    """A failure that may pass."""

    wait = 0  # seconds that the server asked us to stay away
    advice = ""


class Refused(Transient):
    """The server said no, so the size of the request was not at fault."""

    def __init__(self, status: int, headers: Mapping[str, str], by_hub: bool = False) -> None:
        super().__init__(f"HTTP {status}")
        self.wait = _requested_wait(headers)
        if by_hub and status == 429:
            self.advice = _HUB_ADVICE


class Retries:
    """Counts failures in a row, so that a long download may drop any number of times."""

    def __init__(self, place: str, limit: int = len(_WAITS)) -> None:
        self._place, self._limit, self._failures = place, limit, 0

    def note_progress(self) -> None:
        self._failures = 0

    def wait_after(self, failure: Transient) -> None:
        if self._failures == self._limit:
            raise ShardmillError(
                f"{self._place}: gave up after {self._limit + 1} attempts ({failure}). "
                f"{failure.advice or 'Check the address and the connection'}, "
                "then run the same command again"
            ) from None
        seconds = min(max(_WAITS[self._failures], failure.wait), _LONGEST_WAIT)
        self._failures += 1
        if seconds >= _WAIT_WORTH_A_NOTE:
            say(f"{self._place}: {failure}; trying again in {seconds:g} s")
        if failure.advice:
            say_once(f"{failure}. {failure.advice}")
        sleep(seconds)


def _requested_wait(headers: Mapping[str, str]) -> int:
    """From Retry-After, or from the Hub's `RateLimit: "resolvers";r=0;t=55`."""
    asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    asked = asked or re.search(r"r\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", ""))
    return int(asked[1]) if asked else 0


def retried(action: Callable[[], T], place: str, first_contact: bool = False) -> T:
    retries = Retries(place, _FIRST_CONTACT_RETRIES) if first_contact else Retries(place)
    while True:
        try:
            return action()
        except Transient as failure:
            retries.wait_after(failure)
