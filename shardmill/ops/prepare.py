"""Text to token shards: `prepare`, from its settings to a job."""

import functools
import json
import numbers
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import xxhash

from shardmill.errors import (
    SettingError,
    ShardmillError,
    as_choice,
    as_count,
    as_number,
    as_path,
    check_types,
    flag,
    names_keywords,
)
from shardmill.io import hub
from shardmill.io.console import say, short
from shardmill.jobs.job import Job, ShardLimits, piece_bytes_for
from shardmill.ops.recipes import FINEWEB_VERSIONS, RECIPES, Recipe
from shardmill.ops.row_filter import FileFilter
from shardmill.ops.row_source import CHUNK_BYTES, RowSource, paths_in
from shardmill.ops.running import Runner, open_result, summarize
from shardmill.ops.text_encoder import TextEncoder, plan_tasks
from shardmill.readers import InputFile, ReadOptions, find_inputs, without_secrets
from shardmill.shards.dataset import Dataset
from shardmill.shards.writer import DEFAULT_SHARD_SIZE, Vocabulary, Writer
from shardmill.tokenizer import Tokenizer, TokenizerLike, load_tokenizer

if TYPE_CHECKING:
    from shardmill.tokenizer.chat import ChatEncoder

_VAL_FRACTION = 0.01
_FILES_AHEAD = 2
_BYTES_PER_TOKEN = 4  # a guess that only sets the size of tasks


@names_keywords()
def prepare(
    source: str | os.PathLike[str] | Iterable[Any],
    out: str | os.PathLike[str] | None = None,
    tokenizer: TokenizerLike = "gpt2",
    *,
    filter: Callable[[Any], Any] | None = None,
    text_field: str | None = None,
    template: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    chat: bool = False,
    chat_template: str | os.PathLike[str] | None = None,
    on_error: Literal["fail", "skip"] = "fail",
    delimiter: str | int | None = None,
    shard_size: int | str | None = None,
    max_tokens: int | str | None = None,
    val_fraction: float | None = None,
    val_tokens: int | str | None = None,
    input: str | os.PathLike[str] | None = None,
    version: Literal["10B", "100B", "350B", None] = None,
    workers: int | str | None = None,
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
        filter: Gets each whole row, and returns whether to keep it. A bare string, or a text
            file's document, comes as `{"text": ...}`.
        text_field: The field that holds the text, such as `"meta.body"`.
        template: Builds each document from fields, such as `"{title}: {body}"`.
        separator: ShardLimits text files into documents.
        encoding: That of text files with no byte order mark, if it is not UTF-8.
        chat: Read conversations, and store a mask that trains on the replies only.
        chat_template: A file with the Jinja template for `chat`.
        on_error: `"skip"` counts and lists a bad row, and goes on.
        delimiter: The name or id of the token before each document.
        shard_size: Tokens in a shard, 100M by default. A count is a number, or text like `"100M"`.
        max_tokens: Stop at the last document that fits. An endless source needs this.
        val_fraction: The share of documents to hold out, by a hash of their text. Default 0.01.
        val_tokens: Hold out this many tokens from the start instead, as llm.c does.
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
    reading = {"text_field": text_field, "template": template, "separator": separator}
    reading["encoding"] = encoding
    check_types((str,), "a string", **reading)
    check_types((bool,), "True or False", chat=chat)
    check_types((str, numbers.Integral), "a token's name or id", delimiter=delimiter)
    if filter is not None and not callable(filter):
        raise SettingError(f"--filter: {filter!r:.60} is not a function of a row")
    as_choice("on_error", on_error, ("fail", "skip"))
    as_choice("version", version, (None, *FINEWEB_VERSIONS))
    out = None if out is None else as_path("out", out)
    input = None if input is None else as_path("input", input)
    shard_size = None if shard_size is None else as_count("shard_size", shard_size)
    max_tokens = None if max_tokens is None else as_count("max_tokens", max_tokens)
    runner = Runner(workers, ray, overwrite, engine)
    # With none of these, a recipe's folder has its plain name.
    variations = (input, delimiter, shard_size, max_tokens, val_fraction, val_tokens, filter)
    is_varied = chat or any(value is not None for value in (*variations, *reading.values()))

    paths = paths_in(source)
    recipe = _recipe(paths, input, version)
    for keyword in ("separator", "encoding"):
        if paths is None and reading[keyword] is not None:
            raise SettingError(f"{flag(keyword)} is for files, and this source gives rows")
    given: dict[str, Any] = {key: value for key, value in reading.items() if value is not None}
    options = ReadOptions(**recipe.options | given, chat=bool(chat), on_error=on_error)
    val_is_first_shard = recipe.val_is_first_shard and val_tokens is None
    shard_size = shard_size or DEFAULT_SHARD_SIZE
    val_fraction, val_tokens = _val_split(val_fraction, val_tokens, recipe, shard_size)
    no_train_advice = functools.partial(_no_train_advice, val_tokens, val_is_first_shard)
    if max_tokens and max_tokens <= val_tokens:
        raise ShardmillError(no_train_advice(max_tokens))

    version = version or "10B"
    files = recipe.files(version) if input is None else find_inputs([input])
    file_filter = FileFilter(filter) if paths and filter is not None else None
    tokenizer = load_tokenizer(tokenizer, delimiter=delimiter, engine=engine)
    if chat_template:
        # As part of the tokenizer, it reaches the model that is trained on these shards.
        tokenizer = tokenizer.with_chat_template(_read_template(chat_template, chat))
    chat_encoder = _chat_encoder(tokenizer) if chat else None
    settings = {
        "tokenizer": tokenizer.setting,
        "delimiter": tokenizer.delimiter,
        "shard_size": shard_size,
        "val_fraction": val_fraction,
        "val_tokens": val_tokens,
        "max_tokens": max_tokens,
        **options.to_dict(),
        **({"filter": file_filter.setting} if file_filter else {}),
    }
    task_bytes = _task_bytes(files, max_tokens)
    rows = None if paths else RowSource(source, options, filter, task_bytes)

    if not out:
        named = [rows.input["version"]] if rows else _names_of_sources(paths or [], input)
        folder = recipe.folder.format(version=version)
        out = _default_folder(folder, named, settings, is_varied)
    _check_apart(out, [*(paths or []), input or ""])
    writer = Writer.to_folder(out, recipe.name, Vocabulary.of(tokenizer), has_mask=options.chat)
    writer.check_shard_size(shard_size, "lower --shard-size")
    reads: dict[str, Any]
    if rows:
        reads = {"tasks": functools.partial(rows.tasks, writer), "inputs": [rows.input]}
        if overwrite:  # a difference may show only midway, too late to start again
            reads["update_inputs"] = lambda recorded: []
    else:
        files_ahead = 0 if max_tokens else _FILES_AHEAD  # the job may never reach them
        reads = {
            "tasks": functools.partial(plan_tasks, files, options, task_bytes, files_ahead),
            "inputs": [asdict(file) for file in files],
            "update_inputs": functools.partial(hub.update_inputs, files),
            "worker_env": hub.client_env(files),
        }
    job = Job(
        command="prep",
        writer=writer,
        tokenizer=tokenizer,
        encoder=TextEncoder(tokenizer, options, val_fraction, chat_encoder, file_filter),
        piece_bytes=task_bytes,
        cuts=ShardLimits(shard_size, val_tokens, max_tokens),
        settings=settings,
        no_train_advice=no_train_advice,
        **reads,
    )
    result = runner.run(job)
    if rows:
        rows.check_same_as(writer, result.manifest.counts)
    summarize(job, result)
    return open_result(job)


def _recipe(paths: list[str] | None, input: str | None, version: str | None) -> Recipe:
    """The recipe that `paths` names. Any other source makes a recipe too."""
    recipe = RECIPES.get(paths[0]) if paths and len(paths) == 1 else None
    if version and not (recipe and "{version}" in recipe.folder):
        raise ShardmillError("--version is for the recipes fineweb and fineweb-edu")
    if input is not None and not recipe:
        raise ShardmillError(f"--input goes with one recipe, of: {', '.join(RECIPES)}")
    if paths is None:
        return Recipe("data", "data", lambda _: [])
    first = paths[0]
    if recipe and os.path.exists(first) and input is None:
        say(f"{first} is taken as the recipe. For what lies here by that name, write ./{first}")
    return recipe or Recipe(_name_of(first), _name_of(first), lambda _: find_inputs(paths))


def _name_of(source: str) -> str:
    source = without_secrets(source)
    if source.startswith("hf:") and not source.startswith("hf://"):
        source = re.split("[:@]", source.removeprefix("hf:"))[0]
    elif pattern := re.search(r"[^/]*[*?[]", source):
        source = source[: pattern.start()]
    return _safe_name(os.path.basename(os.path.abspath(source)).lstrip(".").partition(".")[0])


def _safe_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("_.-")[:40] or "data"


def _read_template(file: str | os.PathLike[str], chat: bool) -> str:
    if not chat:
        raise ShardmillError("--chat-template goes with --chat")
    path = as_path("chat_template", file)
    if "{{" in path or "{%" in path:
        raise SettingError("--chat-template names a file: save the template in one")
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ShardmillError(f"--chat-template {path} is not UTF-8 text") from None


def _chat_encoder(tokenizer: Tokenizer) -> "ChatEncoder":
    from shardmill.tokenizer.chat import ChatEncoder

    chat = ChatEncoder(tokenizer)
    say(f"rendering conversations with {chat.description}")
    return chat


def _val_split(fraction: Any, tokens: Any, recipe: Recipe, shard_size: int) -> tuple[float, int]:
    """The share of documents and the number of tokens to hold out, of which one is 0."""
    if fraction is not None and tokens is not None:
        raise SettingError("--val-tokens is not allowed with --val-fraction: give one")
    if fraction is None and tokens is None:
        fraction = recipe.val_fraction
        tokens = shard_size if recipe.val_is_first_shard else recipe.val_tokens
    if tokens is not None:
        return 0.0, as_count("val_tokens", tokens, least=0)
    fraction = _VAL_FRACTION if fraction is None else fraction
    return as_number("val_fraction", fraction, zero=True, below=1) or 0.0, 0


def _no_train_advice(val_tokens: int, val_is_first_shard: bool, tokens: int) -> str:
    fault = f"all {tokens:,} tokens would go to val, and none to train"
    if not val_tokens:
        return f"{fault}. Set --val-fraction 0, or cut text files into documents with --separator"
    smaller = short(10 ** max(len(str(tokens)) - 2, 0))
    if val_is_first_shard:
        return f"{fault}, since val is the first shard. Set --shard-size {smaller}, or --val-tokens"
    return f"{fault}. Set a smaller --val-tokens, such as {smaller}"


def _names_of_sources(paths: list[str], input: str | None) -> list[str]:
    """The sources as a default folder knows them. A recipe's name is in the folder's already."""
    is_recipe = len(paths) == 1 and paths[0] in RECIPES
    sources = filter(None, [input] if is_recipe else paths)
    return [without_secrets(path) if ":" in path else os.path.abspath(path) for path in sources]


def _default_folder(
    name: str, sources: list[str], settings: dict[str, Any], is_varied: bool
) -> str:
    """The same call gets the same folder, and another call another."""
    tokenizer = settings["tokenizer"]["name"]
    folder = f"shards/{name}-{_safe_name(tokenizer.rpartition('/')[2])}"
    if not sources and not is_varied and tokenizer in ("gpt2", "llama3"):
        return folder
    decisive = {key: value for key, value in settings.items() if value and key != "on_error"}
    digest = xxhash.xxh3_64_hexdigest(json.dumps([sources, decisive], sort_keys=True).encode())
    return f"{folder}-{digest[:6]}"


def _check_apart(out: str, sources: list[str]) -> None:
    for source in sources:
        if os.path.isdir(source) and os.path.isdir(out) and os.path.samefile(source, out):
            raise ShardmillError(f"--out {out} is also a source: give the shards their own folder")


def _task_bytes(files: list[InputFile], max_tokens: int | None) -> int:
    wanted = max_tokens and max_tokens * _BYTES_PER_TOKEN
    if not files:
        return min(piece_bytes_for(wanted), CHUNK_BYTES) if wanted else CHUNK_BYTES
    size = sum(file.size for file in files)
    return piece_bytes_for(min(size, wanted or size))
