"""Text to token shards: `prepare`, from its settings to a job."""

import functools
import json
import os
import re
from dataclasses import replace
from itertools import islice
from typing import Any

import xxhash

from shardmill.calls import operation
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.jobs.job import Job, NoDataset, ShardLimits, Totals, check_not_empty
from shardmill.jobs.run import run_job
from shardmill.ops.prepare.encoder import TextEncoder
from shardmill.ops.prepare.options import PrepareOptions
from shardmill.ops.prepare.python_source import PythonSource, paths_in
from shardmill.ops.prepare.recipes import RECIPES, Recipe, ValSplit
from shardmill.ops.prepare.row_filter import FileFilter, record_and_text
from shardmill.ops.prepare.split_notes import split_lines
from shardmill.ops.prepare.tasks import file_inputs, file_plan, task_bytes_of
from shardmill.ops.prepare.where import Where
from shardmill.ops.summary import open_result, summarize
from shardmill.ops.user_filter import PortableFilter
from shardmill.readers import FileRange, InputFile, ReadOptions, list_inputs, without_secrets
from shardmill.readers.fields.sample import SampledFields
from shardmill.readers.finding.walk import is_shard_folder
from shardmill.readers.reading import read_rows
from shardmill.readers.splits import ignore_splits_advice
from shardmill.shards.dataset import Dataset
from shardmill.shards.writer import DEFAULT_SHARD_SIZE, Vocabulary, Writer, tokenizer_files
from shardmill.text.encoder import DocumentEncoder
from shardmill.text.splitter import Splitter
from shardmill.tokenizer import load_tokenizer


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
    paths = paths_in(options.source)  # None if it holds the rows itself
    recipe = _recipe(paths, options.input, options.version)
    reading = {
        "text_field": options.text_field,
        "template": options.template,
        "separator": options.separator,
        "encoding": options.encoding,
        "header": options.header,
        "quoting": options.quoting,
        "ignore_splits": options.ignore_splits or None,
    }
    changes = (
        options.input,
        options.delimiter,
        options.shard_size,
        options.max_tokens,
        options.val_fraction,
        options.val_tokens,
        options.where,
        options.filter,
    )
    is_default = not options.chat and all(value is None for value in (*changes, *reading.values()))
    version, shard_size = options.version or "10B", options.shard_size or DEFAULT_SHARD_SIZE
    read_options = _read_options(
        recipe, paths, **reading, chat=bool(options.chat), on_error=options.on_error
    )
    condition = None if options.where is None else Where(options.where)
    val = _val_split(recipe, options.val_fraction, options.val_tokens, shard_size)
    if options.max_tokens and options.max_tokens <= val.tokens:
        raise ShardmillError(val.no_train_advice(options.max_tokens))

    own_paths = [] if recipe.source else paths or []
    if options.input is not None:
        own_paths = [os.fspath(options.input)]
    is_recipe = paths and not own_paths
    listing = (
        recipe.listing(version, read_options) if is_recipe else list_inputs(own_paths, read_options)
    )
    val_files = listing.held_out("val")
    files = val_files + listing.for_training  # val first, so that max_tokens reaches it
    if val_files and options.val_fraction is None and not val.tokens:
        val = ValSplit()
    splitter = Splitter(
        listing, files, val.fraction, hashes_stated_train=options.val_fraction is not None
    )
    function = PortableFilter(options.filter) if paths and options.filter is not None else None
    file_filter = FileFilter(condition, function) if paths and (condition or function) else None
    tokenizer = load_tokenizer(
        options.tokenizer,
        delimiter=options.delimiter,
        engine=options.engine,
        allow_lossy=options.allow_lossy,
    )
    documents = DocumentEncoder.for_shards(
        tokenizer,
        chat=options.chat,
        template_file=options.chat_template,
        is_delimiter_given=options.delimiter is not None,
    )
    tokenizer = documents.tokenizer
    settings = {
        "tokenizer": tokenizer.setting,
        "delimiter": tokenizer.delimiter,
        "shard_size": shard_size,
        "val_fraction": val.fraction,
        "val_tokens": val.tokens,
        "max_tokens": options.max_tokens,
        **read_options.to_dict(),
        **({"where": options.where} if condition else {}),
        **({"filter": function.setting} if function else {}),
        **({"val_files": len(val_files)} if val_files else {}),
    }
    task_bytes = task_bytes_of(files, options.max_tokens)
    rows = (
        None
        if paths
        else PythonSource(options.source, read_options, condition, options.filter, task_bytes)
    )

    names = [rows.input["version"]] if rows else list(map(_stable_name, own_paths))
    out = os.fspath(options.out or _default_folder(recipe, version, names, settings, is_default))
    _check_apart(out, [*(paths or []), *own_paths])
    writer = Writer.to_folder(
        out, recipe.name, Vocabulary.of(tokenizer), has_mask=read_options.chat
    )
    writer.check_shard_size(shard_size, f"lower {named('shard_size')}")
    if rows:
        inputs, plan = rows.inputs(options.overwrite), rows.plan(writer)
    else:
        inputs = file_inputs(files)
        plan = file_plan(files, read_options, task_bytes, options.max_tokens)

    def check_totals(totals: Totals) -> None:
        if condition:
            fields = functools.partial(_first_fields, rows, files, read_options)
            condition.check(fields, totals.tally, totals.is_complete)
        if totals.is_complete and not totals.train_tokens:
            has_test = any("in the test split" in key for key in totals.tally)
            check_not_empty(inputs, totals.tally, ignore_splits_advice() if has_test else "")
            raise NoDataset(f"{writer.path} was not made: {val.no_train_advice(totals.val_tokens)}")

    job = Job(
        command="prep",
        writer=writer,
        extra_files=functools.partial(tokenizer_files, tokenizer),
        encoder=TextEncoder(documents, read_options, splitter, file_filter),
        task_bytes=task_bytes,
        limits=ShardLimits(shard_size, val.tokens, options.max_tokens),
        settings=settings,
        inputs=inputs,
        plan=plan,
        engine=options.engine,
        check_totals=check_totals,
    )
    result = run_job(job, options)
    if rows:
        rows.check_same_as(writer, result.manifest.counts)
    summarize(job, result, split_lines(listing, result.manifest))
    return open_result(job)


def _first_fields(rows: PythonSource | None, files: list[InputFile], options: ReadOptions) -> str:
    records = rows.first_records if rows else []
    for file in files[:1]:
        reading = replace(options, on_error="skip", with_records=True)
        batches = read_rows(FileRange(0, file, file.size), reading, all_fields=False)
        records = [record_and_text(row)[0] for batch in islice(batches, 1) for row in batch.values]
    return SampledFields([r if isinstance(r, dict) else {"text": r} for r in records], "").listing()


def _recipe(paths: list[str] | None, input: object, version: str | None) -> Recipe:
    """The recipe that `paths` names, or else a plain one that is named after the source."""
    recipe = RECIPES.get(paths[0]) if paths and len(paths) == 1 else None
    if version and not (recipe and recipe.has_versions):
        raise ShardmillError(f"{named('version')} is for the recipes fineweb and fineweb-edu")
    if input is not None and not recipe:
        raise ShardmillError(f"{named('input')} goes with one recipe, of: {', '.join(RECIPES)}")
    if paths is None:
        return Recipe("data")
    first = paths[0]
    if recipe and input is None and version is None and _may_be_source(first):
        raise ShardmillError(
            f"{first} is a recipe, and also lies in this folder. Write ./{first} for what lies "
            f"here, or {first} {named('input')} {first} to read that by the recipe. For the "
            "recipe's own files, run this in another folder"
        )
    return recipe or Recipe(_name_of(first))


def _may_be_source(path: str) -> bool:
    """Whether something lies at `path` that is not the output of a job."""
    return not is_shard_folder(os.listdir(path)) if os.path.isdir(path) else os.path.exists(path)


def _name_of(source: str) -> str:
    source = without_secrets(source)
    if source.startswith("hf:") and not source.startswith("hf://"):
        source = re.split("[:@]", source.removeprefix("hf:"))[0]
    elif pattern := re.search(r"[^/]*[*?[]", source):
        source = source[: pattern.start()]
    return _safe_name(os.path.basename(os.path.abspath(source)).lstrip(".").partition(".")[0])


def _safe_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("_.-")[:40] or "data"


def _read_options(recipe: Recipe, paths: list[str] | None, **settings: Any) -> ReadOptions:
    given = {keyword: value for keyword, value in settings.items() if value is not None}
    for keyword in ("separator", "encoding", "header", "quoting"):
        if paths is None and keyword in given:
            raise SettingError(f"{named(keyword)} is for files, and this source gives rows")
    return ReadOptions(**{**recipe.options, **given})


def _val_split(recipe: Recipe, fraction: float | None, tokens: int | None, shard: int) -> ValSplit:
    if fraction is not None or tokens is not None:
        return ValSplit(fraction or 0.0, tokens or 0)
    return recipe.val._replace(tokens=shard) if recipe.val.is_first_shard else recipe.val


def _stable_name(path: str) -> str:
    return without_secrets(path) if ":" in path else os.path.abspath(path)


def _default_folder(
    recipe: Recipe, version: str, sources: list[str], settings: dict[str, Any], is_default: bool
) -> str:
    """The same call gets the same folder, and another call another. A bare recipe needs no hash."""
    name, tokenizer = recipe.name + version * recipe.has_versions, settings["tokenizer"]["name"]
    folder = f"shards/{name}-{_safe_name(tokenizer.rpartition('/')[2])}"
    if not sources and is_default and tokenizer in ("gpt2", "llama3"):
        return folder
    decisive = {key: value for key, value in settings.items() if value and key != "on_error"}
    digest = xxhash.xxh3_64_hexdigest(json.dumps([sources, decisive], sort_keys=True).encode())
    return f"{folder}-{digest[:6]}"


def _check_apart(out: str, sources: list[str]) -> None:
    for source in sources:
        if os.path.isdir(source) and os.path.isdir(out) and os.path.samefile(source, out):
            raise ShardmillError(
                f"{named('out')} {out} is also a source: give the shards their own folder"
            )
