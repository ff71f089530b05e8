"""Every command, with its options, its call and its printer.

To add a command, write one module that has these three, and give it a row here:

    "count": Command("count words", "ops.count", "CountOptions", "count", "print_count"),

That makes both `shardmill count` and `shardmill.count`. `options.py` shows how to declare options.
The rows hold names, not objects, so that a command imports only what it runs.
"""

from pkgutil import resolve_name
from typing import Any, NamedTuple


class Command(NamedTuple):
    summary: str
    module: str  # below `shardmill`; it defines or imports the next three
    options: str  # a subclass of `Options`
    call: str  # a function of the options, decorated with `operation`
    printer: str = ""  # a function of the call's result and the options; it may return a status
    # The options' own module, if they have one. Then `--help` does not wait for NumPy or torch.
    options_in: str = ""
    # Whether its workers should import `module` while the command does. That must start no thread.
    starts_workers_early: bool = False

    def load(self, name: str) -> Any:
        """Import this command's options, call or printer, by its name."""
        module = self.options_in if self.options_in and name == self.options else self.module
        return resolve_name(f"shardmill.{module}:{name}")


DATA_COMMANDS = {
    "prep": Command(
        "tokenize text into shards",
        "ops.prepare.prepare",
        "PrepareOptions",
        "prepare",
        options_in="ops.prepare.options",
        starts_workers_early=True,
    ),
    "retokenize": Command(
        "turn shards into those of another vocabulary",
        "ops.convert.retokenize",
        "RetokenizeOptions",
        "retokenize",
        options_in="ops.convert.options",
        starts_workers_early=True,
    ),
    "score": Command(
        "add a column of scores or languages to a dataset",
        "ops.score.score",
        "ScoreOptions",
        "score",
        "print_json",
        options_in="ops.score.options",
    ),
    "curate": Command(
        "filter, deduplicate, decontaminate, mix and shuffle shards",
        "ops.curate.curate",
        "CurateOptions",
        "curate",
        options_in="ops.curate.options",
        starts_workers_early=True,
    ),
    "convert": Command(
        "write the same documents in another format",
        "ops.convert.convert",
        "ConvertOptions",
        "convert",
        options_in="ops.convert.options",
        starts_workers_early=True,
    ),
    "fit-tokenizer": Command(
        "fit a byte-level BPE or SuperBPE to text",
        "ops.fit_tokenizer.fit",
        "FitTokenizerOptions",
        "fit_tokenizer",
        options_in="ops.fit_tokenizer.options",
    ),
    "fit-classifier": Command(
        "fit a classifier that tells good texts from bad ones",
        "ops.classifier.fit",
        "FitClassifierOptions",
        "fit_classifier",
        "print_json",
        options_in="ops.classifier.options",
    ),
    "info": Command(
        "print a dataset's counts, vocabulary and document lengths",
        "ops.inspect.info",
        "InfoOptions",
        "info",
        "print_info",
        options_in="ops.inspect.options",
    ),
    "show": Command(
        "print documents as text, and where they came from",
        "ops.inspect.show",
        "ShowOptions",
        "show",
        "print_documents",
        options_in="ops.inspect.options",
    ),
    "report": Command(
        "write an HTML page on datasets, and on what curate removed",
        "ops.report.report",
        "ReportOptions",
        "report",
        "print_report",
        options_in="ops.report.options",
    ),
    "search": Command(
        "find a phrase, and the steps that trained on it",
        "ops.inspect.search",
        "SearchOptions",
        "search",
        "print_hits",
        options_in="ops.inspect.options",
    ),
    "verify": Command(
        "check a dataset for damage",
        "ops.inspect.verify",
        "VerifyOptions",
        "verify",
        "print_verdict",
        options_in="ops.inspect.options",
    ),
}
MODEL_COMMANDS = {
    "train": Command(
        "train a model, or resume a run",
        "runs.train",
        "TrainOptions",
        "train",
        options_in="training.config.options",
    ),
    "generate": Command(
        "continue a prompt",
        "runs.generate",
        "GenerateModelOptions",
        "generate",
        "print_samples",
        options_in="runs.options",
    ),
    "evaluate": Command(
        "score a model on held-out text and on tasks",
        "runs.evaluate",
        "EvaluateModelOptions",
        "evaluate",
        "print_scores",
        options_in="runs.options",
    ),
    "export": Command(
        "write a model as a folder that transformers loads",
        "runs.export",
        "ExportModelOptions",
        "export",
        "print_how_to_load",
        options_in="runs.options",
    ),
    "trace": Command(
        "print the batch that a run trained on at one step",
        "runs.trace",
        "TraceOptions",
        "trace",
        "print_segments",
    ),
    "compare": Command(
        "set the settings, scores and curves of runs side by side",
        "runs.compare",
        "CompareOptions",
        "compare",
        "print_comparison",
    ),
    "ablate": Command(
        "find out which data is better, over several seeds",
        "studies.ablate",
        "AblateOptions",
        "ablate",
        "print_results",
        options_in="studies.options",
    ),
    "tune-mix": Command(
        "propose the weights of a mix, from small trials",
        "studies.tune_mix",
        "TuneMixOptions",
        "tune_mix",
        "print_mix",
        options_in="studies.options",
    ),
}
COMMANDS = DATA_COMMANDS | MODEL_COMMANDS
