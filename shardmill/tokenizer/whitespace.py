"""Cuts huge runs of white space, on which the reference engines panic."""

import itertools
import re

MAX_RUN = 100_000

# Unicode's White_Space, which is what the engines mean by \s.
_SPACE = "[\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
_LONG_RUN = re.compile(f"(?<!{_SPACE}){_SPACE}{{{MAX_RUN + 1},}}")


def cut_long_runs(text: str) -> list[str]:
    """The text in pieces, cut after every `MAX_RUN` characters of a longer run."""
    block = MAX_RUN // 2  # every long run covers a whole block, and most texts have no such block
    if not any(text[at : at + block].isspace() for at in range(0, len(text), block)):
        return [text]
    runs = _LONG_RUN.finditer(text)
    cuts = [cut for run in runs for cut in range(run.start() + MAX_RUN, run.end(), MAX_RUN)]
    return [text[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(text)])]
