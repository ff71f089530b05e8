"""`shardmill export`: writes a model as a folder that transformers loads."""

from pathlib import Path

import torch.distributed as dist

from shardmill.calls import operation
from shardmill.console import byte_size, say
from shardmill.model.hf.architectures import NanoChat
from shardmill.model.hf.export import History, export_model
from shardmill.model.hf.export_state import ScoringRows
from shardmill.model.hf.files import WEIGHTS_FILE, is_run
from shardmill.runs.options import ExportModelOptions, ExportOptions
from shardmill.runs.trained_model import TrainedModel
from shardmill.training.checkpoint.lineage import lineage_of


@operation(ExportModelOptions)
def export(options: ExportModelOptions) -> Path:
    """Write a model and its tokenizer as a folder that transformers loads. Return the folder.

    >>> _ = shardmill.train("shards/web", out="runs/doc", steps=2, seq_len=32, batch_size=2)
    >>> shardmill.export("runs/doc", "exports/doc")
    PosixPath('exports/doc')
    """
    return write_export(TrainedModel(options.model), options)


def write_export(model: TrainedModel, options: ExportOptions) -> Path:
    """Write the export and return its folder. Under torchrun, only the first rank writes."""
    folder = Path(options.folder)
    if dist.is_initialized() and dist.get_rank() != 0:
        return folder
    weights = model.weights
    lineage = lineage_of(model.name, weights)
    rows = ScoringRows(lineage.seq_len, lineage.packing, lineage.document_mask)
    history = History(
        base=model.base,
        is_base=not is_run(model.name),
        is_chat=weights.is_chat,
        max_seq_len=weights.max_seq_len,
        rows=None if rows == ScoringRows(weights.max_seq_len) else vars(rows),
    )
    chat = weights.is_chat if options.chat is None else options.chat
    tokenizer = model.require_tokenizer()
    class_name = export_model(model.module, tokenizer, folder, options.dtype, chat, history)
    size = byte_size((folder / WEIGHTS_FILE).stat().st_size)
    say(f"wrote {folder}: {class_name}, {size} of {options.dtype} weights, and the tokenizer")
    if class_name == NanoChat.name:
        say(f"{class_name} needs transformers 5 or later")
    return folder


def print_how_to_load(folder: Path, options: ExportModelOptions) -> None:
    say(f'load it with transformers.AutoModelForCausalLM.from_pretrained("{folder}")')
