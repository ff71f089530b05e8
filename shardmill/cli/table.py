"""Every command, with its options, its call and its printer.

A name is "module:name" below `shardmill`, or a bare name in the module that was named before it.
They are strings so that a command imports only what it runs, and parses its flags before that.
Each call is also `shardmill.NAME` in Python.
"""

from typing import NamedTuple


class Command(NamedTuple):
    summary: str
    options: str  # its subclass of `Options`
    call: str  # a function of the options, decorated with `operation`
    printer: str = ""  # a function of the call's result and the options; it may return a status


DATA_COMMANDS = {
    "prep": Command(
        "tokenize text into shards",
        "ops.prepare.options:PrepareOptions",
        "ops.prepare.prepare:prepare",
    ),
    "retokenize": Command(
        "turn shards into those of another vocabulary",
        "ops.convert.options:RetokenizeOptions",
        "ops.convert.retokenize:retokenize",
    ),
    "curate": Command(
        "filter, deduplicate, decontaminate, mix and shuffle shards",
        "ops.curate.options:CurateOptions",
        "ops.curate.curate:curate",
    ),
    "convert": Command(
        "write the same documents in another format",
        "ops.convert.options:ConvertOptions",
        "ops.convert.convert:convert",
    ),
    "fit-tokenizer": Command(
        "fit a byte-level BPE or SuperBPE to text",
        "ops.fit_tokenizer.options:FitTokenizerOptions",
        "ops.fit_tokenizer.fit:fit_tokenizer",
    ),
    "info": Command(
        "print a dataset's counts, vocabulary and document lengths",
        "ops.inspect.options:InfoOptions",
        "ops.inspect.info:info",
        "print_info",
    ),
    "show": Command(
        "print documents as text, and where they came from",
        "ops.inspect.options:ShowOptions",
        "ops.inspect.show:show",
        "print_documents",
    ),
    "search": Command(
        "find a phrase, and the steps that trained on it",
        "ops.inspect.options:SearchOptions",
        "ops.inspect.search:search",
        "print_hits",
    ),
    "verify": Command(
        "check a dataset for damage",
        "ops.inspect.options:VerifyOptions",
        "ops.inspect.verify:verify",
        "print_verdict",
    ),
}
MODEL_COMMANDS = {
    "train": Command(
        "train a model, or resume a run",
        "training.config.options:TrainOptions",
        "runs.train:train",
    ),
    "generate": Command(
        "continue a prompt",
        "runs.options:GenerateCommand",
        "runs.generate:generate",
        "print_samples",
    ),
    "evaluate": Command(
        "score a model on shards and on tasks",
        "runs.options:EvaluateCommand",
        "runs.evaluate:evaluate",
        "print_scores",
    ),
    "export": Command(
        "write a model as a folder that transformers loads",
        "runs.options:ExportCommand",
        "runs.export:export",
        "print_how_to_load",
    ),
    "trace": Command(
        "print the batch that a run trained on at one step",
        "runs.trace:TraceOptions",
        "trace",
        "print_segments",
    ),
    "compare": Command(
        "set the settings, scores and curves of runs side by side",
        "runs.compare:CompareOptions",
        "compare",
        "print_comparison",
    ),
}
COMMANDS = DATA_COMMANDS | MODEL_COMMANDS


def full_name(command: Command, part: str) -> str:
    """Return "shardmill.module:name" for a command's "options", "call" or "printer"."""
    module = ""
    for each in ("options", "call", "printer"):
        own_module, _, name = getattr(command, each).rpartition(":")
        module = own_module or module
        if each == part:
            break
    return f"shardmill.{module}:{name}"
