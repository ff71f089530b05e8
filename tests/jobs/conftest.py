import gzip
import shutil
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.commands import contents, finish, start, with_flags, write_jsonl
from tests.curating import dataset, messy
from tests.references import prose


@dataclass
class Trial:
    """A command, and what it writes when nothing gets in its way."""

    hook: Path
    template: list
    result: dict = None
    changes: list = None

    def arguments(self, out, *flags):
        return with_flags([out if part == "OUT" else part for part in self.template], *flags)

    def start(self, out, *flags, point=0, kind="", **options):
        log = out.with_suffix(".log")
        log.unlink(missing_ok=True)
        fault = {"OUTPUT": out, "LOG": log, "POINT": point, "KIND": kind}
        env = {f"FAULT_{key}": str(value) for key, value in fault.items()}
        env["PYTHONPATH"] = f"{self.hook}:{Path(__file__).parents[2]}"
        return start(*self.arguments(out, *flags), env=env, **options)

    def run(self, out, *flags, **fault):
        """How it ended, and the changes that it made."""
        ended = finish(self.start(out, *flags, **fault))
        return ended, [line.strip() for line in out.with_suffix(".log").read_text().splitlines()]


@pytest.fixture(scope="session")
def trials(tmp_path_factory, fitted, styles):
    folder, documents = tmp_path_factory.mktemp("trials"), prose(12_000)
    (folder / "hook").mkdir()
    shutil.copy(Path(__file__).with_name("faults.py"), folder / "hook/sitecustomize.py")
    with write_jsonl(folder / "text/a.jsonl", documents[:1000]).open("a") as file:
        file.write("{broken\n")
    packed = write_jsonl(folder / "text/b.jsonl.gz", documents[1000:11_000])
    packed.write_bytes(gzip.compress(packed.read_bytes(), 1))
    pq.write_table(pa.table({"text": documents[11_000:]}), folder / "text/c.parquet", 100)

    prep = ["prep", folder / "text", "--out", "OUT", "--tokenizer", fitted, "--on-error", "skip"]
    commands = {
        "prep": [*prep, "--shard-size", "200k", "--val-fraction", 0.2],
        "retokenize": ["retokenize", folder / "prep", "OUT", styles["superbpe"]],
    }
    copied, items = messy(1500)
    for name, texts in {"web": copied[300:], "more": copied[:300]}.items():
        dataset(folder / name, texts[20:], texts[:20], fitted)
    commands["curate"] = [
        *("shardmill", "curate", f"{folder / 'web'}:4", f"{folder / 'more'}:1", "--out", "OUT"),
        *("--dedup", "near", "--decontaminate", write_jsonl(folder / "test.jsonl", items)),
        *("--min-doc-tokens", 150, "--shuffle", "--shard-size", "50k"),
    ]
    found = {}
    for name, command in commands.items():
        trial = found[name] = Trial(folder / "hook", [*command, "--workers", 2])
        ended, trial.changes = trial.run(folder / name, "--workers", 1)
        assert ended.status == 0, ended.err
        trial.result = contents(folder / name)
    return found
