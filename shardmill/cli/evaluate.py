"""`shardmill evaluate`."""

import json
import math
from collections.abc import Sequence
from typing import Any

from shardmill.cli.generate import model_parser
from shardmill.console import byte_size
from shardmill.errors import flag
from shardmill.evals.tasks import TASKS, MultipleChoice, describe_scores

_EXAMPLES = """examples:
  shardmill evaluate runs/demo --shards shards/demo
  shardmill evaluate gpt2 --lambada lambada_test.jsonl --hellaswag hellaswag_val.jsonl --json
"""


def main(prog: str, arguments: Sequence[str]) -> None:
    parser = model_parser(prog, "Score a model on shards and tasks.", _EXAMPLES)
    add = parser.add_argument
    add("--shards", metavar="DIR", help="for loss, perplexity and bits per byte")
    for name, task in TASKS.items():
        add(flag(name), metavar="FILE", help=task.help)
    add("--task", nargs="+", action="extend", metavar="FILE", help=MultipleChoice.help)
    add("--limit", metavar="N", help="only the first N documents, or examples")
    add("--seq-len", metavar="N", help="tokens in a row (as in its first training, up to 2,048)")
    add("--batch-tokens", metavar="N", help="in one pass (2,048; with CUDA 16,384)")
    add("--json", action="store_true", help="print one JSON object")
    add = parser.add_argument_group("shards").add_argument
    add("--split", metavar="val|train", help="which to score (val, or what the run held out)")
    add("--tokenizer", help="for shards that do not say which made them")
    add("--shard-dtype", choices=("uint16", "uint32"), help="for shards with no header")
    add("--delimiter", metavar="ID", help="for shards that use another than the tokenizer's")
    given = vars(parser.parse_args(arguments))
    model, as_json = given.pop("model"), given.pop("json", False)

    from shardmill.runs.run import Run

    results = Run(model).evaluate(**given)
    lines = [_shards_line(results)] if "loss" in results else []
    tasks = {name: scores for name, scores in results.items() if isinstance(scores, dict)}
    lines += [f"{name:<10} {describe_scores(scores)}" for name, scores in tasks.items()]
    print(json.dumps(_finite(results), indent=2) if as_json else "\n".join(lines))


def _shards_line(results: dict[str, Any]) -> str:
    line = "loss {loss:.4f}, perplexity {perplexity:,.2f}".format(**results)
    extent = "{tokens:,} tokens in rows of {seq_len:,}".format(**results)
    if results["bytes"]:
        line += f", {results['bpb']:.4f} bits per byte"
        extent += f", {byte_size(results['bytes'])} of text"
    return f"{results['split']:<11}{line} ({extent})"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
