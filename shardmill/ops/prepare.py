"""Text to token shards: `prepare`, from its settings to a job."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any, Literal

import xxhash

from shardmill.errors import SettingError, ShardmillError, flag, names_keywords
from shardmill.jobs.job import Job, ShardLimits
from shardmill.jobs.run import run_job
from shardmill.ops.recipes import RECIPES, Recipe, ValSplit
from shardmill.ops.row_filter import FileFilter, PortableFilter, record_and_text
from shardmill.ops.row_source import PythonSource, paths_in
from shardmill.ops.running import Count, checks_settings, open_result, summarize
from shardmill.ops.splitter import Splitter, split_lines
from shardmill.ops.text_encoder import TextEncoder, for_chat
from shardmill.ops.text_tasks import job_fields, task_bytes_of
from shardmill.ops.where import Where
from shardmill.readers import FileRange, InputFile, ReadOptions, list_inputs, without_secrets
from shardmill.readers.field_sample import SampledFields
from shardmill.readers.reading import read_rows
from shardmill.readers.walk import is_shard_folder
from shardmill.shards.dataset import Dataset
from shardmill.shards.writer import DEFAULT_SHARD_SIZE, Vocabulary, Writer
from shardmill.tokenizer import TokenizerLike, load_tokenizer


@names_keywords({"--header none": 'header="none"'})
@checks_settings
def prepare(
    source: str | os.PathLike[str] | Iterable[Any],
    out: str | os.PathLike[str] | None = None,
    tokenizer: TokenizerLike = "gpt2",
    *,
    where: str | None = None,
    filter: Callable[[Any], Any] | None = None,
    text_field: str | None = None,
    template: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    header: int | Literal["none"] | None = None,
    quoting: Literal["csv", "none", None] = None,
    chat: bool = False,
    chat_template: str | os.PathLike[str] | None = None,
    on_error: Literal["fail", "skip"] = "fail",
    allow_lossy: bool = False,
    delimiter: str | int | None = None,
    shard_size: Count = None,
    max_tokens: Count = None,
    val_fraction: float | None = None,
    val_tokens: Count = None,
    ignore_splits: bool = False,
    input: str | os.PathLike[str] | None = None,
    version: Literal["10B", "100B", "350B", None] = None,
    workers: Count = None,
    ray: str | None = None,
    overwrite: bool = False,
    engine: Literal["auto", "reference"] = "auto",
) -> Dataset:
    """Tokenize text into shards, and return their train split.

    The same call resumes an unfinished job, and writes nothing for a finished one. Other data,
    settings or another filter are refused, unless `overwrite` is set.

    Args:
        source: A file, folder, glob, URL, `"hf:org/name"` or a list of them; a recipe's name; a
            `datasets.Dataset`; or any iterable of strings or of rows, which are dicts.
        out: A folder or an s3:// URL. By default one in `shards/`, named after the call.
        tokenizer: Whatever `load_tokenizer` takes.
        where: Keeps the rows for which it holds, such as `'meta.score >= 0.8 and lang == "en"'`.
        filter: Gets each whole row, and returns True to keep it, or else False or
            `(False, "reason")`. A bare string, or a text file's document, comes as `{"text": ...}`.
        text_field: The field that holds the text, such as `"meta.body"`.
        template: Builds each document from fields, such as `"{title}: {body}"`.
        separator: Cuts text files into documents.
        encoding: That of all text, JSON and CSV files, if it is not UTF-8.
        header: The line of a table's header, from 1, or `"none"`, where that is in doubt.
        quoting: `"csv"` if a table's quotes enclose cells, or `"none"` if they are text.
        chat: Read conversations, and store a mask that trains on the replies only.
        chat_template: A file with the Jinja template for `chat`.
        on_error: `"skip"` counts and lists a bad row, and goes on.
        allow_lossy: Go on where the tokenizer loses some of the text.
        delimiter: The name or id of the token before each document.
        shard_size: Tokens in a shard, 100M by default. A count is a number, or text like `"100M"`.
        max_tokens: Stop at the last document that fits. An endless source needs this.
        val_fraction: The share of documents to hold out, by a hash of their text. By default
            0.01, unless the files' names or the rows' `split` field say what is held out.
        val_tokens: Hold out this many tokens from the start instead, as llm.c does.
        ignore_splits: Read val and test files, and rows with a `split` field, as training data.
        input: Read a recipe's files from here, with no download.
        version: Which sample of the FineWeb recipes, `"10B"` by default.
        workers: How many processes tokenize. By default one for each usable core.
        ray: The address of a Ray cluster to run on, or `"auto"`.
        overwrite: Replace what an earlier job wrote at `out`.
        engine: `"reference"` leaves the fast engine out. The tokens are the same.

    >>> import shardmill
    >>> rows = ({"text": f"Story {n}.", "score": n % 5} for n in range(100))
    >>> data = shardmill.prepare(
    ...     rows, "shards/stories", "tok.json", filter=lambda row: row["score"] > 3, val_fraction=0
    ... )
    >>> len(data), data.text(0)
    (20, 'Story 4.')
    """
    paths = paths_in(source)  # None if it holds the rows itself
    recipe = _recipe(paths, input, version)
    reading = {
        "text_field": text_field,
        "template": template,
        "separator": separator,
        "encoding": encoding,
        "header": header,
        "quoting": quoting,
        "ignore_splits": ignore_splits or None,
    }
    changes = (input, delimiter, shard_size, max_tokens, val_fraction, val_tokens, where, filter)
    is_default = not chat and all(value is None for value in (*changes, *reading.values()))
    version, shard_size = version or "10B", shard_size or DEFAULT_SHARD_SIZE
    options = _read_options(recipe, paths, **reading, chat=bool(chat), on_error=on_error)
    condition = None if where is None else Where(where)
    val = _val_split(recipe, val_fraction, val_tokens, shard_size)
    if max_tokens and max_tokens <= val.tokens:
        raise ShardmillError(val.no_train_advice(max_tokens))

    own_paths = [] if recipe.source else paths or []
    if input is not None:
        own_paths = [os.fspath(input)]
    is_recipe = paths and not own_paths
    listing = recipe.listing(version, options) if is_recipe else list_inputs(own_paths, options)
    val_files = listing.held_out("val")
    files = val_files + listing.for_training  # val first, so that --max-tokens reaches it
    if val_files and val_fraction is None and not val.tokens:
        val = ValSplit()
    splitter = Splitter.of(listing, files, val.fraction, is_given=val_fraction is not None)
    function = PortableFilter(filter) if paths and filter is not None else None
    file_filter = FileFilter(condition, function) if paths and (condition or function) else None
    tokenizer = load_tokenizer(
        tokenizer, delimiter=delimiter, engine=engine, allow_lossy=allow_lossy
    )
    tokenizer, chat_encoder = for_chat(tokenizer, chat, chat_template, delimiter)
    settings = {
        "tokenizer": tokenizer.setting,
        "delimiter": tokenizer.delimiter,
        "shard_size": shard_size,
        "val_fraction": val.fraction,
        "val_tokens": val.tokens,
        "max_tokens": max_tokens,
        **options.to_dict(),
        **({"where": where} if condition else {}),
        **({"filter": function.setting} if function else {}),
        **({"val_files": len(val_files)} if val_files else {}),
    }
    task_bytes = task_bytes_of(files, max_tokens)
    rows = None if paths else PythonSource(source, options, condition, filter, task_bytes)

    names = [rows.input["version"]] if rows else list(map(_stable_name, own_paths))
    out = os.fspath(out or _default_folder(recipe, version, names, settings, is_default))
    _check_apart(out, [*(paths or []), *own_paths])
    writer = Writer.to_folder(out, recipe.name, Vocabulary.of(tokenizer), has_mask=options.chat)
    writer.check_shard_size(shard_size, "lower --shard-size")
    if rows:
        reads = rows.job_fields(writer, overwrite)
    else:
        reads = job_fields(files, options, task_bytes, max_tokens)
    if condition:
        fields = functools.partial(_first_fields, rows, files, options)
        reads["check_tally"] = functools.partial(condition.check, fields)
    job = Job(
        command="prep",
        writer=writer,
        tokenizer=tokenizer,
        encoder=TextEncoder(tokenizer, options, splitter, chat_encoder, file_filter),
        task_bytes=task_bytes,
        limits=ShardLimits(shard_size, val.tokens, max_tokens),
        settings=settings,
        no_train_advice=val.no_train_advice,
        **reads,
    )
    result = run_job(job, workers=workers, ray=ray, overwrite=overwrite, engine=engine)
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
        raise ShardmillError("--version is for the recipes fineweb and fineweb-edu")
    if input is not None and not recipe:
        raise ShardmillError(f"--input goes with one recipe, of: {', '.join(RECIPES)}")
    if paths is None:
        return Recipe("data")
    first = paths[0]
    if recipe and input is None and version is None and _may_be_source(first):
        raise ShardmillError(
            f"{first} is a recipe, and also lies in this folder. Write ./{first} for what lies "
            f"here, or {first} --input {first} to read that by the recipe. For the recipe's own "
            "files, run this in another folder"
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
            raise SettingError(f"{flag(keyword)} is for files, and this source gives rows")
    return ReadOptions(**{**recipe.options, **given})


def _val_split(recipe: Recipe, fraction: float | None, tokens: int | None, shard: int) -> ValSplit:
    if fraction is not None and tokens is not None:
        raise SettingError("--val-tokens is not allowed with --val-fraction: give one")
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
            raise ShardmillError(f"--out {out} is also a source: give the shards their own folder")
