"""`shardmill evaluate`: scores a model on held-out text and on tasks."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

from shardmill.calls import operation
from shardmill.console import byte_size, plural, printable, say
from shardmill.errors import ShardmillError
from shardmill.evals.likelihood import default_batch_tokens, score_examples
from shardmill.evals.loss import held_out_loss
from shardmill.evals.split import EvalSplit
from shardmill.evals.tasks import EvalTask, describe_scores, perplexity, read_tasks, task_scores
from shardmill.evals.tasks.core import core_scores, describe_core, missing_tasks, read_core
from shardmill.evals.tasks.results_file import results_file
from shardmill.evals.val_set_loss import TokenizedValSet
from shardmill.evals.val_sets import read_val_sets
from shardmill.model.any_model import count_logits
from shardmill.model.device import Device, pick_device
from shardmill.model.objective import ModelBatch, Objective
from shardmill.readers import ReadOptions
from shardmill.runs.options import EvaluateModelOptions, EvaluateOptions
from shardmill.runs.trained_model import TrainedModel
from shardmill.shards.same_vocabulary import vocabularies_differ
from shardmill.training.checkpoint.init_weights import tokenizer_name
from shardmill.training.checkpoint.lineage import lineage_of

_LONGEST_DEFAULT_ROW = 2048


@operation(EvaluateModelOptions)
def evaluate(options: EvaluateModelOptions) -> dict[str, Any]:
    """Score a model on shards, held-out sets and tasks. Return the dict that `--json` prints.

    >>> _ = shardmill.train("shards/web", out="runs/doc", steps=2, seq_len=32, batch_size=2)
    >>> shardmill.evaluate("runs/doc", "shards/web", limit=2)["split"]
    'val'
    """
    return score_model(TrainedModel(options.model), options)


def score_model(model: TrainedModel, options: EvaluateOptions) -> dict[str, Any]:
    """Return the scores on the shards, then the sets' under `val_set`, and then each task's."""
    # Read the files first, so that a mistake in one shows before any slow work.
    reading = ReadOptions.from_options(options)
    val_sets = read_val_sets(options.val_set or {}, options.val_set_size, reading)
    shots, scoring = options.shots or 0, options.scoring or "harness"
    tasks = read_tasks(vars(options), options.task, options.limit, shots, scoring)
    core_tasks = read_core(options.core, options.limit) if options.core else {}
    if core_tasks and (missing := missing_tasks(core_tasks)):
        say(f"there will be no CORE, since {options.core} lacks {', '.join(missing)}")
    device = pick_device(options.device, options.precision)
    batch_tokens = options.batch_tokens or default_batch_tokens(device)
    max_seq_len = model.max_seq_len(options.seq_len)
    if val_sets or tasks or core_tasks:  # fail now, and not after the shards have been scored
        tokenizer = model.require_tokenizer()

    scores: dict[str, Any] = {}
    with results_file(options.per_example) as record, model.running_on(device, "batch_tokens"):

        def score(task: EvalTask) -> dict[str, Any]:
            module, base = model.module, model.base
            results = score_examples(task, module, tokenizer, max_seq_len, batch_tokens, base)
            record(task.name, results)
            return task_scores(task, results)

        if options.shards is not None:
            scores = _score_shards(model, options, device, batch_tokens)
        for name, val_set in val_sets.items():
            val_set = val_set.first(options.limit)
            seq_len = options.seq_len or _default_seq_len(model)
            rows = TokenizedValSet(val_set, tokenizer, seq_len, options.allow_lossy)
            scores.setdefault("val_set", {})[name] = {
                "bpb": rows.score_whole(name, model.module, batch_tokens, device),
                "documents": len(val_set.texts),
                "bytes": rows.size,
                "text": rows.checksum,
                "origin": val_set.origin,
            }
        scores |= {name: score(task) for name, task in tasks.items()}
        if core_tasks:
            scores["core"] = core_scores({name: score(task) for name, task in core_tasks.items()})
    return scores


def _default_seq_len(model: TrainedModel) -> int:
    """Return the row length of the model's first training, so that a fine-tune keeps its base's."""
    first = lineage_of(model.name, model.weights).seq_len
    return min(first, model.weights.max_seq_len, _LONGEST_DEFAULT_ROW)


def _score_shards(
    model: TrainedModel, options: EvaluateOptions, device: Device, batch_tokens: int
) -> dict[str, Any]:
    path, weights = options.shards, model.weights
    lineage = lineage_of(model.name, weights)
    seq_len = options.seq_len or _default_seq_len(model)
    data = EvalSplit(
        path,
        options.split,
        options.limit,
        model_tokenizer=weights.tokenizer,
        trained_on=lineage.trained_on,
        met_unsplit_data=lineage.met_unsplit_data,
        tokenizer=options.tokenizer,
        dtype=options.shard_dtype,
        delimiter=options.delimiter,
    )
    if vocabularies_differ(weights.vocabulary, data.vocabulary):
        raise ShardmillError(
            f"{path} is not in the vocabulary of {model.name}: convert it with "
            f"`shardmill retokenize {path} DST {tokenizer_name(model.name)}`"
        )
    vocab_size = count_logits(model.module)
    if data.tokenizer:
        vocab_size = min(vocab_size, data.tokenizer.vocab_size)

    def checked_batches() -> Iterator[ModelBatch]:
        for batch in data.batches(seq_len, lineage.packing, lineage.document_mask, batch_tokens):
            batch.check_vocabulary(vocab_size)
            yield batch

    objective = Objective(model.module)
    score = held_out_loss(objective, checked_batches(), device, data.tokenizer, data.delimiter)
    if not score.tokens:
        raise ShardmillError(f"{path} has nothing to score in its {data.name} split")
    return {
        "loss": score.loss,
        "perplexity": perplexity(score.loss),
        "bpb": score.bits_per_byte,
        "split": data.name,
        "tokens": int(score.tokens),
        "bytes": int(score.text_bytes),
        "seq_len": seq_len,
    }


def print_scores(scores: dict[str, Any], options: EvaluateModelOptions) -> None:
    """Print one line for the shards, each set and each task, or all scores as JSON."""
    if options.json:
        print(json.dumps(_with_nulls(scores), indent=2))
        return
    if options.shards is not None:
        print(_shards_line(scores))
    for name, own in scores.items():
        if name == "core" and options.core:
            print(*describe_core(own), sep="\n")
        elif name == "val_set":
            print(*itertools.starmap(_val_set_line, own.items()), sep="\n")
        elif isinstance(own, dict):
            print(f"{name:<10} {describe_scores(own)}")


def _shards_line(scores: dict[str, Any]) -> str:
    figures = f"loss {scores['loss']:.4f}, perplexity {scores['perplexity']:,.2f}"
    amount = f"{scores['tokens']:,} tokens in rows of {scores['seq_len']:,}"
    if scores["bytes"]:
        figures += f", {scores['bpb']:.4f} bits per byte"
        amount += f", {byte_size(scores['bytes'])} of text"
    return f"{scores['split']:<10} {figures} ({amount})"


def _val_set_line(name: str, scores: dict[str, Any]) -> str:
    amount = f"{plural(scores['documents'], 'document')}, {byte_size(scores['bytes'])}"
    return printable(f"{name:<10} {scores['bpb']:.4f} bits per byte ({amount}, {scores['origin']})")


def _with_nulls(value: Any) -> Any:
    """Replace NaN and infinity, which JSON does not have, with None."""
    if isinstance(value, dict):
        return {key: _with_nulls(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
