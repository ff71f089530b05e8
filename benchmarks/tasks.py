"""Times tasks on GPT-2 beside nanochat's core_eval.py, and compares the verdict on each example.

Both run in this process on one thread. The times are CPU seconds, without loading the model.
"""

import json
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardmill
from benchmarks.table import Row, markdown
from shardmill.cli.dispatch import run_command
from shardmill.cli.parser import Parser

MODEL = "openai-community/gpt2"
_TYPES = {"choices": "multiple_choice", "context_options": "schema", "context": "language_modeling"}


class PeerModel:
    """transformers' GPT-2, as core_eval.py calls a model."""

    max_seq_len = 1024

    def __init__(self) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        return self._model(ids, use_cache=False).logits


class PeerTokenizer:
    """transformers' tokenizer, as core_eval.py calls one."""

    def __init__(self) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def get_bos_token_id(self) -> int:
        return self._tokenizer.bos_token_id

    def __call__(self, texts: list[str], prepend: int) -> list[list[int]]:
        return [[prepend, *ids] for ids in self._tokenizer(texts, verbose=False).input_ids]


def main() -> None:
    parser = Parser("python -m benchmarks.tasks", __doc__)
    parser.add_argument("nanochat", type=Path, help="a checkout of karpathy/nanochat")
    parser.add_argument("files", type=Path, nargs="+", help="JSONL files of CORE's tasks")
    parser.add_argument("--shots", type=int, default=10)
    parser.add_argument("--limit", type=int, default=40, help="how many examples of each file")
    flags = parser.parse_args()
    if flags.limit <= flags.shots:
        parser.error("nanochat draws shots from the scored examples: give a --limit above --shots")

    torch.set_num_threads(1)
    evaluate = runpy.run_path(str(flags.nanochat / "nanochat/core_eval.py"))["evaluate_example"]
    run, model, tokenizer = shardmill.Run(MODEL), PeerModel(), PeerTokenizer()
    for each in (run.model, model):  # the first pass reads the weights from the disk
        with torch.no_grad():
            each(torch.zeros(1, 8, dtype=torch.int64))

    def ours(path: Path) -> list[bool]:
        settings = {"shots": flags.shots, "limit": flags.limit, "scoring": "core", "device": "cpu"}
        with tempfile.TemporaryDirectory() as scratch:
            run.evaluate(task=path, per_example=Path(scratch, "results"), **settings)
            return [result["correct"] for result in _rows(Path(scratch, "results"))]

    def theirs(path: Path) -> list[bool]:
        data = _rows(path)[: flags.limit]
        kind = next(kind for field, kind in _TYPES.items() if field in data[0])
        task = {"task_type": kind, "num_fewshot": flags.shots, "continuation_delimiter": " "}
        return [evaluate(n, model, tokenizer, data, "cpu", task) for n in range(len(data))]

    rows = []
    for path in flags.files:
        (own, own_seconds), (other, other_seconds) = _timed(ours, path), _timed(theirs, path)
        same = sum(a == b for a, b in zip(own, other, strict=True))
        rows.append(
            Row(
                f"{path.stem}, {len(own):,} examples, {flags.shots} shots",
                f"{own_seconds:.1f} CPU s, {sum(own)} right",
                "nanochat's core_eval.py",
                f"{other_seconds:.1f} CPU s, {sum(other)} right",
                f"{other_seconds / own_seconds:.2f}x, with {same} verdicts the same",
            )
        )
    print(markdown(rows))


def _rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _timed(score: Callable[[Path], list[bool]], path: Path) -> tuple[list[bool], float]:
    started = time.process_time()
    verdicts = score(path)
    return verdicts, time.process_time() - started


if __name__ == "__main__":
    run_command(main)
