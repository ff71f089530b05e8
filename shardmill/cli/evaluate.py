"""python -m train.evaluate"""

import json
import math
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardmill.cli.command import Parser, count
from shardmill.cli.model_flags import MODEL_HELP, add_machine_flags
from shardmill.evals.tasks import HellaSwag, Lambada, Task, perplexity
from shardmill.io.console import Progress, byte_size, plural, say

if TYPE_CHECKING:
    from shardmill.model.device import Device
    from shardmill.training.run import Trained

_TASKS: dict[str, type[Task]] = {"lambada": Lambada, "hellaswag": HellaSwag}
_EXAMPLES = """examples:
  python -m train.evaluate runs/demo --shards shards/demo
  python -m train.evaluate gpt2 --lambada lambada_test.jsonl --hellaswag hellaswag_val.jsonl --json
"""


def main(prog: str, arguments: Sequence[str]) -> None:
    args = _parse(arguments)
    # A mistake in a file shows now, and not after the shards have been scored.
    files = {name: path for name in _TASKS if (path := getattr(args, name))}
    tasks = {name: _TASKS[name](path, args.limit) for name, path in files.items()}

    from shardmill.model.device import pick_device
    from shardmill.training.run import open_trained

    device = pick_device(args.device, args.precision)
    trained = open_trained(args.model, args.seq_len)
    if tasks:
        trained.need_tokenizer()
    batch_tokens = args.batch_tokens or (16_384 if device.is_cuda else 2_048)

    with trained.running_on(device, "--batch-tokens"):
        results = _score_shards(args, trained, device, batch_tokens) if args.shards else {}
        if results and not args.json:
            print(_shards_line(results), flush=True)
        for name, task in tasks.items():
            results[name] = _score_task(task, trained, batch_tokens)
            if not args.json:
                print(_task_line(name, results[name]), flush=True)
    if args.json:
        print(json.dumps(_finite(results), indent=2))


def _parse(arguments: Sequence[str] | None) -> Namespace:
    parser = Parser("python -m train.evaluate", "Score a model on shards and tasks.", _EXAMPLES)
    add = parser.add_argument
    add("model", metavar="RUN|HF_NAME", help=MODEL_HELP)
    add("--shards", metavar="DIR", help="for loss, perplexity and bits per byte")
    add("--lambada", type=Path, metavar="FILE", help="JSONL of LAMBADA (OpenAI's version)")
    add("--hellaswag", type=Path, metavar="FILE", help="JSONL of HellaSwag, with labels")
    add("--limit", type=count, metavar="N", help="only the first N documents, or examples")
    add("--seq-len", type=count, metavar="N", help="tokens that the model sees (as in training)")
    add("--batch-tokens", type=count, metavar="N", help="in one pass (2,048; with CUDA 16,384)")
    add("--json", action="store_true", help="print one JSON object")
    add = parser.add_argument_group("shards").add_argument
    add("--split", choices=("val", "train"), help="which to score (val, if there is one)")
    add("--tokenizer", help="for shards that do not say which made them")
    add("--shard-dtype", choices=("uint16", "uint32"), help="for shards with no header")
    add("--delimiter", metavar="ID", help="for shards that use another than the tokenizer's")
    add_machine_flags(parser)
    args = parser.parse_args(arguments)
    if not (args.shards or args.lambada or args.hellaswag):
        parser.error("give something to score on: --shards, --lambada or --hellaswag")
    return args


def _score_shards(
    args: Namespace, trained: "Trained", device: "Device", batch_tokens: int
) -> dict[str, Any]:
    from shardmill.evals.split import open_passage, score_passage

    hints = {"tokenizer": args.tokenizer, "dtype": args.shard_dtype, "delimiter": args.delimiter}
    passage = open_passage(args.shards, args.split, args.limit, trained, hints)
    score = score_passage(passage, trained, device, batch_tokens)
    return {
        "loss": score.loss,
        "perplexity": perplexity(score.loss),
        "bpb": score.bits_per_byte,
        "split": passage.split,
        "tokens": int(score.tokens),
        "bytes": int(score.text_bytes),
        "seq_len": trained.seq_len,
    }


def _score_task(task: Task, trained: "Trained", batch_tokens: int) -> dict[str, Any]:
    from shardmill.evals.likelihood import encode_requests, score_requests

    requests = encode_requests(trained.need_tokenizer(), task.pairs(), trained.reach)
    if cut := sum(request.is_cut for request in requests):
        say(
            f"{task.title}: {cut:,} of {plural(len(requests), 'text')} cut from the left, "
            f"since the model reads {trained.reach:,} tokens"
        )
    with Progress(task.title, len(requests), "endings") as progress:
        likelihoods = score_requests(trained.model, requests, batch_tokens, progress.advance)
    return task.metrics(likelihoods) | {"examples": len(task.examples)}


def _shards_line(results: dict[str, Any]) -> str:
    line = "loss {loss:.4f}, perplexity {perplexity:,.2f}".format(**results)
    extent = "{tokens:,} tokens in rows of {seq_len:,}".format(**results)
    if results["bytes"]:
        line += f", {results['bpb']:.4f} bits per byte"
        extent += f", {byte_size(results['bytes'])} of text"
    return f"{results['split']:<11}{line} ({extent})"


def _task_line(name: str, results: dict[str, Any]) -> str:
    formats = {"accuracy": ".2%", "accuracy_norm": ".2%", "perplexity": ",.2f"}
    scores = [f"{key} {results[key]:{spec}}" for key, spec in formats.items() if key in results]
    return f"{name:<11}{', '.join(scores)} ({plural(results['examples'], 'example')})"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
