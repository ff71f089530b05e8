"""The retry policy: which failures are tried again, for how long, and what the user is told."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic, sleep, time

from shardmill.console import say, say_once
from shardmill.errors import ShardmillError

SILENT_SECONDS = 20  # a request fails once no byte has moved for this long
_WAITS = (0, 0, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30)  # seconds before each retry
PATIENCE_SECONDS = 55  # give up after this long without progress, not counting requested waits
_FEWEST_ATTEMPTS = 3
_FIRST_CONTACT_ATTEMPTS = 6  # a mistyped host should not take a minute to report
_LONGEST_WAIT = 300  # the Hub counts requests in windows of five minutes
DELAY_WORTH_A_NOTE = 4  # seconds


class TransientError(ShardmillError):
    """A failure that a retry may cure."""

    wait = 0  # seconds that the server asked us to wait
    advice = ""


class Unreachable(TransientError):
    """No connection could be made, or a driver failed in a way that may be the user's mistake."""


class StatusError(TransientError):
    """An HTTP status that is worth a retry. A smaller request would not help."""

    def __init__(self, status: int, headers: Mapping[str, str], advice: str = "") -> None:
        super().__init__(f"HTTP {status}")
        self.wait, self.advice = _asked_wait(headers), advice


class GaveUp(ShardmillError):
    """The retries have run out."""


def is_transient(status: int) -> bool:
    """Whether a retry may help. It may for any server error but a missing feature or full disk."""
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505, 507))


def caused_by(error: BaseException, kind: type) -> bool:
    """Return whether an error is of this kind, or was raised because of or while handling one."""
    chain = [error]
    for each in chain:
        links = (each.__cause__, each.__context__)
        chain += [link for link in links if link is not None and link not in chain]
    return any(isinstance(each, kind) for each in chain)


class Retries:
    """Paces the retries of one request. Only failures in a row count towards giving up."""

    # When the last note was printed, and the wait that it announced. All instances share it, so
    # that an outage that hits many threads is reported once.
    _noted = (-math.inf, 0.0)

    def __init__(self, path: str, is_first_contact: bool = False) -> None:
        self._path, self._is_first_contact = path, is_first_contact
        self.note_progress()

    def note_progress(self) -> None:
        self._failures, self._failing_since = 0, monotonic()

    def wait_after(self, failure: TransientError) -> None:
        """Wait until the next attempt is due, or raise GaveUp."""
        self._failures += 1
        self._is_first_contact &= isinstance(failure, Unreachable)
        stalled = monotonic() - self._failing_since
        most_attempts = _FIRST_CONTACT_ATTEMPTS if self._is_first_contact else len(_WAITS) + 1
        if stalled > PATIENCE_SECONDS:
            most_attempts = _FEWEST_ATTEMPTS
        is_cleanup_after_ctrl_c = caused_by(failure, KeyboardInterrupt)
        if self._failures >= most_attempts or is_cleanup_after_ctrl_c:
            raise GaveUp(
                f"{self._path}: gave up after {self._failures} attempts ({failure}). "
                f"{failure.advice or 'Check the address and the connection'}, "
                "then run the same command again"
            ) from None
        backoff = _WAITS[self._failures - 1]
        seconds = max(backoff, min(failure.wait, _LONGEST_WAIT))
        self._failing_since += seconds - backoff  # a wait that the server asked for does not count
        if max(stalled, seconds) >= DELAY_WORTH_A_NOTE:
            self._note(failure, seconds)
        if failure.advice:
            say_once(f"{failure}. {failure.advice}")
        sleep(seconds)

    def _note(self, failure: TransientError, seconds: float) -> None:
        when, wait = Retries._noted
        if seconds > wait or monotonic() - when > wait:
            Retries._noted = monotonic(), max(seconds, DELAY_WORTH_A_NOTE)
            delay = f" in {seconds:g} s" if seconds else ""
            say(f"{self._path}: {failure}; trying again{delay}")


def _asked_wait(headers: Mapping[str, str]) -> int:
    """Return the seconds to wait, from Retry-After or the Hub's `RateLimit: "api";r=0;t=55`."""
    from email.utils import mktime_tz, parsedate_tz

    after = headers.get("retry-after", "")
    if re.fullmatch(r"\d{1,18}", after):
        return int(after)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(after):
            now = parsedate_tz(headers.get("date", ""))  # our own clock may be wrong
            return max(math.ceil(mktime_tz(date) - (mktime_tz(now) if now else time())), 0)
    limit = re.search(r"r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,18})", headers.get("ratelimit", ""))
    return int(limit[1]) if limit else 0
