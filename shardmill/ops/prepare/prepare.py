"""`prepare`: builds the job that turns text into token shards, and runs it."""

import functools
import os
from typing import Any

from shardmill.calls import operation
from shardmill.console import plural
from shardmill.errors import ShardmillError, named
from shardmill.jobs.job import Job, NoDataset, Plan, ShardLimits, Totals, check_not_empty
from shardmill.jobs.run import run_job
from shardmill.jobs.tasks import skipped_rows
from shardmill.ops.prepare.default_folder import default_folder
from shardmill.ops.prepare.encoder import NO_SPLIT_VALUE, STATED, TextEncoder
from shardmill.ops.prepare.file_source import FileSource
from shardmill.ops.prepare.options import PrepareOptions
from shardmill.ops.prepare.paths import paths_in, recipe_for
from shardmill.ops.prepare.python_source import PythonSource
from shardmill.ops.prepare.recipes import Recipe, ValSplit
from shardmill.ops.summary import open_result, summarize
from shardmill.readers import Listing, ReadOptions
from shardmill.readers.splits import ignore_splits_advice
from shardmill.shards.dataset import Dataset
from shardmill.shards.manifest.manifest import VAL_FRACTION_GIVEN, ColumnEntry, Manifest
from shardmill.shards.writer import DEFAULT_SHARD_SIZE, Vocabulary, Writer, tokenizer_files
from shardmill.split_names import VAL_FRACTION
from shardmill.text.encoder import DocumentEncoder
from shardmill.text.splitter import Splitter
from shardmill.tokenizer import Tokenizer, load_tokenizer

TextSource = FileSource | PythonSource  # the two have the same attributes and methods


@operation(PrepareOptions)
def prepare(options: PrepareOptions) -> Dataset:
    """Tokenize text into shards, and return their train split.

    `source` may also be a list of paths, a `datasets.Dataset`, or any iterable of strings or of
    dicts. `tokenizer` is whatever `load_tokenizer` takes. The same call resumes an unfinished job,
    and writes nothing for a finished one. Other data, settings or another filter are refused,
    unless `overwrite` is set.

    >>> import shardmill
    >>> rows = ({"text": f"Story {n}.", "score": n % 5} for n in range(100))
    >>> data = shardmill.prepare(
    ...     rows, "shards/stories", "tok.json", filter=lambda row: row["score"] > 3, val_fraction=0
    ... )
    >>> len(data), data.text(0)
    (20, 'Story 4.')
    """
    paths = paths_in(options.source)
    recipe = recipe_for(paths, options)
    shard_size = options.shard_size or DEFAULT_SHARD_SIZE
    val = _val_split(recipe, options, shard_size)
    source = _open_source(paths, recipe, options)
    if source.listing.held_out("val") and options.val_fraction is None and not val.tokens:
        val = ValSplit()  # the source's own val files take the place of the default share
        if options.split_by:
            raise _two_splits_error(f"{source.listing.names('val')} is already val")
    documents = _document_encoder(options)
    settings = _stored_settings(documents.tokenizer, shard_size, val, source, options)
    if options.val_fraction and options.val_fraction == _default_fraction(recipe, source, options):
        settings[VAL_FRACTION_GIVEN] = True
    out = options.out or default_folder(recipe, source.identity(), settings, options)
    _check_not_a_source(out, [*(paths or []), options.input or ""])

    vocabulary = Vocabulary.of(documents.tokenizer)
    columns = {name: ColumnEntry() for name in source.kept.columns}
    writer = Writer.to_folder(out, recipe.name, vocabulary, has_mask=options.chat, columns=columns)
    writer.check_shard_size(shard_size, f"lower {named('shard_size')}")
    is_given = options.val_fraction is not None
    splitter = Splitter(source.listing, source.files, val.fraction, hashes_stated_train=is_given)
    job = Job(
        command="prep",
        settings=settings,
        inputs=source.inputs(),
        plan=Plan(functools.partial(source.tasks, writer)),
        task_bytes=source.task_bytes,
        encoder=TextEncoder(documents, source.reading, splitter, source.file_filter, source.kept),
        engine=options.engine,
        check_totals=functools.partial(_check_totals, source, val, writer, options),
        writer=writer,
        limits=ShardLimits(shard_size, val.tokens, options.max_tokens),
        extra_files=functools.partial(tokenizer_files, documents.tokenizer),
    )
    result = run_job(job, options)
    if isinstance(source, PythonSource):  # the job can compare only the first rows by itself
        source.check_same_as(writer, result.manifest.counts)
    notes = _split_lines(source.listing, result.manifest, is_given)
    notes += _split_by_lines(result.manifest)
    summarize(job, result, notes, choices=_tokenizer_lines(documents))
    return open_result(job)


def _val_split(recipe: Recipe, options: PrepareOptions, shard_size: int) -> ValSplit:
    """Return what to hold out: what the options say, or else what the recipe does."""
    val = recipe.val
    if options.val_fraction is not None or options.val_tokens is not None:
        val = ValSplit(fraction=options.val_fraction or 0.0, tokens=options.val_tokens or 0)
    elif options.split_by:
        val = ValSplit(fraction=val.fraction or VAL_FRACTION)
    elif val.is_first_shard:
        val = val._replace(tokens=shard_size)
    if options.max_tokens and options.max_tokens <= val.tokens:
        raise ShardmillError(val.why_no_train(options.max_tokens))
    return val


def _default_fraction(recipe: Recipe, source: TextSource, options: PrepareOptions) -> float:
    """Return the share that would be held out if no --val-fraction were given."""
    if source.listing.held_out("val"):
        return 0.0
    return recipe.val.fraction or (VAL_FRACTION if options.split_by else 0.0)


def _two_splits_error(stated: str) -> NoDataset:
    return NoDataset(
        f"{named('split_by')} would choose val, but {stated}. To choose it anew from all rows, add "
        f"{named('ignore_splits', True)}. To hold out a share of the others too, give "
        f"{named('val_fraction')}"
    )


def _open_source(paths: list[str] | None, recipe: Recipe, options: PrepareOptions) -> TextSource:
    reading = ReadOptions.from_options(options, **recipe.read_options)
    if paths is None:
        return PythonSource(reading, options)
    return FileSource(paths, recipe, reading, options)


def _document_encoder(options: PrepareOptions) -> DocumentEncoder:
    tokenizer = load_tokenizer(
        options.tokenizer,
        delimiter=options.delimiter,
        engine=options.engine,
        allow_lossy=options.allow_lossy,
    )
    return DocumentEncoder.for_shards(
        tokenizer,
        chat=options.chat,
        template_file=options.chat_template,
        is_delimiter_given=options.delimiter is not None,
    )


def _stored_settings(
    tokenizer: Tokenizer,
    shard_size: int,
    val: ValSplit,
    source: TextSource,
    options: PrepareOptions,
) -> dict[str, Any]:
    """Return all that decides the output. The manifest stores these keys, in this order."""
    settings = {
        "tokenizer": tokenizer.setting,
        "delimiter": tokenizer.delimiter,
        "shard_size": shard_size,
        "val_fraction": val.fraction,
        "val_tokens": val.tokens,
        "max_tokens": options.max_tokens,
        **source.reading.to_dict(),
        **source.kept.settings,
    }
    if options.where is not None:
        settings["where"] = options.where
    if source.file_filter and source.file_filter.function:
        settings["filter"] = source.file_filter.function.setting
    if val_files := source.listing.held_out("val"):
        settings["val_files"] = len(val_files)
    return settings


def _check_not_a_source(out: str, sources: list[str]) -> None:
    for source in sources:
        if os.path.isdir(source) and os.path.isdir(out) and os.path.samefile(source, out):
            raise ShardmillError(
                f"{named('out', out)} is also a source: give the shards their own folder"
            )


def _check_totals(
    source: TextSource, val: ValSplit, writer: Writer, options: PrepareOptions, totals: Totals
) -> None:
    """Stop at a field that no row has, if the split is unclear, or with nothing to train on."""
    if source.where:
        source.where.check_fields_exist(totals, source.first_records)
    source.kept.check_fields_exist(totals, source.first_records)
    if options.split_by and options.val_fraction is None and totals.tally[STATED]:
        raise _two_splits_error("rows state their own split")
    if totals.is_complete and not totals.train_tokens:
        has_test_rows = "in the test split" in skipped_rows(totals.tally)
        advice = ignore_splits_advice() if has_test_rows else ""
        check_not_empty(source.inputs(), totals.tally, advice)
        raise NoDataset(f"{writer.path} was not made: {val.why_no_train(totals.tally['tokens'])}")


def _tokenizer_lines(documents: DocumentEncoder) -> list[str]:
    """Say in the summary which delimiter and which chat template were used."""
    tokenizer, chat = documents.tokenizer, documents.chat
    name = tokenizer.decode([tokenizer.delimiter])
    line = f"delimiter {name if name.isprintable() else ascii(name)} ({tokenizer.delimiter})"
    roles = {"BOS": tokenizer.bos_token, "EOS": tokenizer.eos_token}
    declared = {role: token for role, token in roles.items() if token}
    if chat and chat.bos is not None:
        if chat.bos == tokenizer.delimiter:
            line += ", which the template writes itself"
    elif declared and name not in declared.values():
        others = " and ".join(f"{token} as its {role}" for role, token in declared.items())
        line += f"; {tokenizer.name} declares {others}. To use another, give {named('delimiter')}"
    return [line, f"rendered with {chat.description}"] if chat else [line]


def _split_lines(listing: Listing, manifest: Manifest, is_fraction_given: bool) -> list[str]:
    """Say where the val split came from or why there is none, and which test files stayed out."""
    lines, fraction = [], manifest.settings["val_fraction"]
    has_val = any(shard.split == "val" for shard in manifest.shards)
    if names := listing.names("val"):
        more = f", and {100 * fraction:g}% of the other documents" if fraction else ""
        lines.append(f"val is {names}{more}")
    elif manifest.counts.get(STATED) and has_val:
        more = ""
        if manifest.settings["val_tokens"]:
            more = f", and the first {manifest.settings['val_tokens']:,} tokens"
        elif fraction and is_fraction_given:
            more = f", and {100 * fraction:g}% of the other documents"
        elif fraction and manifest.counts[STATED] < manifest.counts["documents"]:
            more = f", and {100 * fraction:g}% of the documents that state no split"
        lines.append(f"val is any rows whose split field says so{more}")
    elif manifest.counts.get(STATED):
        lines.append(
            f"there is no val split, since no row's split is val: give {named('val_fraction')} "
            f"and {named('overwrite', True)}"
        )
    elif fraction and not has_val:
        lines.append(
            f"there is no val split: {100 * fraction:g}% of so few documents is none. To get one, "
            f"raise {named('val_fraction')}"
        )
    if names := listing.names("test"):
        lines.append(f"left out {names}, as test data")
    return lines


def _split_by_lines(manifest: Manifest) -> list[str]:
    """Say which field chose val, and how many documents had no value there."""
    field, fraction = manifest.settings.get("split_by"), manifest.settings["val_fraction"]
    if not (field and fraction):
        return []
    line = f"a hash of {field} chose the {100 * fraction:g}% for val"
    if lacking := manifest.counts.get(NO_SPLIT_VALUE):
        line += f", or of the text in the {plural(lacking, 'row')} with no {field}"
    return [line]
