"""A RUN or an HF_NAME, opened for use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from shardmill.errors import ShardmillError
from shardmill.model.device import Device
from shardmill.model.gpt import GPT
from shardmill.model.pretrained import load_pretrained
from shardmill.tokenizer import Tokenizer, load_tokenizer
from shardmill.training.checkpoint import is_run, open_checkpoint

_LONGEST_DEFAULT_ROW = 2048


@dataclass(frozen=True)
class Trained:
    name: str
    model: GPT
    tokenizer: Tokenizer | None  # a run on bare shards may have none
    tokenizer_name: str  # what another command's TOKENIZER should be
    vocabulary: str | None
    reach: int  # the longest input that it has learned to read, which may be below its context
    seq_len: int  # the length of row to score shards in
    document_mask: bool = False
    whole_documents: bool = False  # its rows began where documents do

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ShardmillError(
                f"{self.name} has no tokenizer: run its training command again with --tokenizer"
            )
        return self.tokenizer

    @contextmanager
    def running_on(self, device: Device, batch_flag: str) -> Iterator[None]:
        """Move the model there. `batch_flag` is the one to lower if memory runs out."""
        try:
            self.model.to(device.place)
            with device.autocast():
                yield
        except torch.OutOfMemoryError:
            raise ShardmillError(
                f"the {device.name} ran out of memory: lower {batch_flag} or --seq-len, "
                "or give --device cpu"
            ) from None


def open_trained(name: str, seq_len: int | None = None) -> Trained:
    """`seq_len` replaces both lengths."""
    trained = _open_run(name) if is_run(name) else _open_pretrained(name)
    if seq_len is None:
        return trained
    if seq_len > (context := trained.model.config.context):
        raise ShardmillError(f"--seq-len {seq_len} is beyond {name}'s context: {context} at most")
    return replace(trained, reach=seq_len, seq_len=seq_len)


def _open_pretrained(name: str) -> Trained:
    model, tokenizer = load_pretrained(name)
    context = model.config.context
    seq_len = min(context, _LONGEST_DEFAULT_ROW)
    return Trained(name, model, tokenizer, name, tokenizer.fingerprint, context, seq_len)


def _open_run(name: str) -> Trained:
    checkpoint = open_checkpoint(name)
    model, settings = checkpoint.load_model(), checkpoint.state["settings"]
    folder = checkpoint.run / "tokenizer"
    return Trained(
        name,
        model,
        tokenizer=load_tokenizer(folder) if folder.is_dir() else None,
        tokenizer_name=str(checkpoint.run) if checkpoint.path.samefile(name) else name,
        vocabulary=checkpoint.state["vocabulary"],
        reach=min(checkpoint.state["reach"], model.config.context),
        seq_len=settings["seq_len"],
        document_mask=bool(settings.get("document_mask")),
        whole_documents=settings.get("packing") == "best-fit",
    )
