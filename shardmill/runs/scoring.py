"""`evaluate` on shards: which tokens a model is scored on, and in what rows."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardmill.checks import as_count
from shardmill.errors import ShardmillError
from shardmill.evals.loss import held_out_loss
from shardmill.evals.split import EvalSplit
from shardmill.evals.tasks import perplexity
from shardmill.model.device import Device
from shardmill.model.objective import ModelBatch, Objective, logits_at
from shardmill.shards import Dataset
from shardmill.shards.same_vocabulary import vocabularies_differ
from shardmill.training.checkpoint.init_weights import InitWeights, tokenizer_name
from shardmill.training.checkpoint.lineage import lineage_of

_LONGEST_ROW = 2048


class ScoreRequest(NamedTuple):
    """The keywords of `Run.evaluate` that concern shards."""

    shards: str | os.PathLike[str] | Dataset
    split: str | None
    limit: int | None
    seq_len: int | None
    batch_tokens: int
    hints: dict[str, Any]  # for `open_dataset`


def score_shards(
    name: str, loaded: InitWeights, request: ScoreRequest, device: Device
) -> dict[str, Any]:
    shards = request.shards
    path = os.fspath(shards.address if isinstance(shards, Dataset) else shards)
    lineage = lineage_of(name, loaded)
    past = lineage.trained_on, lineage.met_unsplit_data
    data = EvalSplit(path, request.split, request.limit, loaded.tokenizer, *past, **request.hints)
    usual = min(lineage.seq_len, loaded.max_seq_len, _LONGEST_ROW)
    seq_len = as_count("seq_len", request.seq_len or usual)
    if vocabularies_differ(loaded.vocabulary, data.vocabulary):
        raise ShardmillError(
            f"{path} is not in the vocabulary of {name}: convert it with "
            f"`shardmill retokenize {path} DST {tokenizer_name(name)}`"
        )
    vocab_size = next(logits_at(loaded.model, [[0]], [1])).shape[1]
    if data.tokenizer:
        vocab_size = min(vocab_size, data.tokenizer.vocab_size)

    def batches() -> Iterator[ModelBatch]:
        layout = lineage.packing, lineage.document_mask
        for batch in data.batches(seq_len, request.batch_tokens, *layout):
            batch.check_vocabulary(vocab_size)
            yield batch

    score = held_out_loss(
        Objective(loaded.model), batches(), device, data.tokenizer, data.delimiter
    )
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
