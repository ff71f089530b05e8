"""Times curate --rules web beside datatrove's four filters, and compares their verdicts.

`python -m benchmarks.cleaning_rules PAGES.jsonl...` only compares them, on pages with a `text`.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import shardmill
from benchmarks.corpus import all_documents, ten_copies
from benchmarks.curating import beside_datatrove, compile_kernels, curate, datatrove_program
from benchmarks.measure import measure, measure_module
from benchmarks.rules_peer import REASONS
from benchmarks.table import Row
from shardmill.ops.curate.web.rules import GROUPS

_PEER = "rules_peer.py"


def run(corpus: Path, work: Path) -> Iterator[Row]:
    compile_kernels(work, curate(work / "gpt2", "--rules", "web"))
    ten = work / "ten-gpt2"
    measure_module("prep", ten_copies(corpus, "parquet", work), "--out", ten)
    texts, rules = list(all_documents(corpus)), curate(ten, "--rules", "web")
    own, theirs, ratio = beside_datatrove(rules, _PEER, texts, work, copies=10)
    yield Row("curate, web rules, ten copies", own, "datatrove's four filters", theirs, ratio)


def print_agreement(pages: Path, work: Path) -> None:
    """For the whole pipeline and each group, count the same verdicts, and list what differs."""
    output = measure([*datatrove_program(_PEER, work), pages]).stdout
    by_line = dict(enumerate(map(json.loads, output.splitlines()), start=1))
    shardmill.prepare(pages, work / "pages", text_field="text", val_fraction=0, overwrite=True)
    for rules in ("web", *GROUPS):
        ours = _verdicts(work / "pages", rules, work / "cleaned")
        theirs = {line: tuple(by_line[line][rules]) for line in ours}
        agreed = sum((ours[line][0] is None) == (theirs[line][0] is None) for line in ours)
        differing = [line for line in sorted(ours) if ours[line] != theirs[line]]
        print(
            f"{pages}, {rules}: of {len(ours):,} pages, {agreed:,} have the same verdict, "
            f"and {len(ours) - len(differing):,} the same reason or text too"
        )
        for line in differing:
            own, other = (each[line][0] or "kept" for each in (ours, theirs))
            print(f"  line {line}: {own}, and for datatrove {other}")


def _verdicts(source: Path, rules: str, out: Path) -> dict[int, tuple[str | None, str | None]]:
    """Return our verdicts in the form of the peer's, by each page's line."""
    kept = shardmill.curate(source, out, rules=rules, overwrite=True)
    verdicts: dict[int, tuple[str | None, str | None]] = {}
    for number in range(len(kept)):
        verdicts[int(kept.origin(number).split()[-1].replace(",", ""))] = None, kept.text(number)
    if (out / "removed.jsonl").exists():
        for removal in map(json.loads, (out / "removed.jsonl").read_bytes().splitlines()):
            verdicts[removal["line"]] = REASONS[removal["rule"]], None
    return verdicts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for path in sys.argv[1:]:
            print_agreement(Path(path), Path(scratch))
