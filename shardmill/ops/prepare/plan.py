"""From the flags to a job."""

import functools
import json
import os
import re
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from shardmill.errors import ShardmillError
from shardmill.io import hub
from shardmill.io.console import say, short
from shardmill.jobs.job import Cuts, Job, piece_bytes_for, tokenizer_setting
from shardmill.ops.prepare.encoder import TextEncoder
from shardmill.ops.prepare.recipes import FINEWEB_VERSIONS, RECIPES, Recipe
from shardmill.ops.prepare.tasks import plan_tasks
from shardmill.readers import InputFile, ReadOptions, find_inputs, without_secrets
from shardmill.shards.writer import DEFAULT_SHARD_SIZE, Vocabulary, Writer
from shardmill.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from shardmill.tokenizer.chat import ChatEncoder

_VAL_FRACTION = 0.01
_FILES_AHEAD = 2
_BYTES_PER_TOKEN = 4  # a guess that only sets the size of tasks
# With none of these, a recipe's folder has its plain name.
_VARIATIONS = (
    "input", "delimiter", "shard_size", "max_tokens", "val_fraction", "val_tokens",
    "text_field", "template", "chat", "separator",
)  # fmt: skip


def plan_job(flags: Namespace) -> Job:
    recipe = _recipe(flags)
    given = {key: getattr(flags, key) for key in ("text_field", "template", "separator")}
    given = {key: value for key, value in given.items() if value is not None}
    options = ReadOptions(**recipe.options | given, chat=flags.chat, on_error=flags.on_error)
    version = flags.version or FINEWEB_VERSIONS[0]
    files = recipe.files(version) if flags.input is None else find_inputs([flags.input])
    tokenizer = load_tokenizer(flags.tokenizer, delimiter=flags.delimiter, engine=flags.engine)
    if flags.chat_template:
        if not flags.chat:
            raise ShardmillError("--chat-template goes with --chat")
        # As part of the tokenizer, it reaches the model that is trained on these shards.
        tokenizer = tokenizer.with_chat_template(_read_template(flags.chat_template))
    chat = _chat_encoder(tokenizer) if flags.chat else None

    shard_size = flags.shard_size or DEFAULT_SHARD_SIZE
    val_fraction, val_tokens = _validation(flags, recipe, shard_size)
    if flags.max_tokens and flags.max_tokens <= val_tokens:
        raise ShardmillError(_no_train_advice(flags, recipe, val_tokens, flags.max_tokens))
    settings = {
        "tokenizer": tokenizer_setting(tokenizer),
        "delimiter": tokenizer.delimiter,
        "shard_size": shard_size,
        "val_fraction": val_fraction,
        "val_tokens": val_tokens,
        "max_tokens": flags.max_tokens,
        **options.to_dict(),
    }

    out = flags.out or _default_folder(flags, recipe.folder.format(version=version), settings)
    _check_apart(out, [*flags.sources, *filter(None, [flags.input])])
    writer = Writer.to_folder(out, recipe.name, Vocabulary.of(tokenizer), has_mask=flags.chat)
    writer.check_shard_size(shard_size, "lower --shard-size")
    piece_bytes = _piece_bytes(files, flags.max_tokens)
    files_ahead = 0 if flags.max_tokens else _FILES_AHEAD  # the job may never reach them
    return Job(
        command="prep",
        writer=writer,
        tokenizer=tokenizer,
        encoder=TextEncoder(tokenizer, options, val_fraction, chat),
        tasks=functools.partial(plan_tasks, files, options, piece_bytes, files_ahead),
        piece_bytes=piece_bytes,
        cuts=Cuts(shard_size, val_tokens, flags.max_tokens),
        settings=settings,
        inputs=[asdict(file) for file in files],
        update_inputs=functools.partial(hub.update_inputs, files),
        worker_env=hub.client_env(files),
        no_train_advice=functools.partial(_no_train_advice, flags, recipe, val_tokens),
    )


def _recipe(flags: Namespace) -> Recipe:
    """Plain sources make a recipe too."""
    first, *others = flags.sources
    recipe = None if others else RECIPES.get(first)
    if flags.version and not (recipe and "{version}" in recipe.folder):
        raise ShardmillError("--version is for the recipes fineweb and fineweb-edu")
    if recipe:
        if os.path.exists(first) and flags.input is None:
            say(f"{first} is taken as the recipe. For what lies here by that name, write ./{first}")
        return recipe
    if flags.input is not None:
        raise ShardmillError(f"--input goes with one recipe, of: {', '.join(RECIPES)}")
    name = _name_of(first)
    return Recipe(name, name, lambda _: find_inputs(flags.sources))


def _name_of(source: str) -> str:
    source = without_secrets(source)
    if source.startswith("hf:") and not source.startswith("hf://"):
        source = re.split("[:@]", source.removeprefix("hf:"))[0]
    elif pattern := re.search(r"[^/]*[*?[]", source):
        source = source[: pattern.start()]
    return _plain(os.path.basename(os.path.abspath(source)).lstrip(".").partition(".")[0])


def _plain(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("_.-")[:40] or "data"


def _read_template(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ShardmillError(f"--chat-template {path} is not UTF-8 text") from None


def _chat_encoder(tokenizer: Tokenizer) -> "ChatEncoder":
    from shardmill.tokenizer.chat import ChatEncoder

    chat = ChatEncoder(tokenizer)
    say(f"rendering conversations with {chat.description}")
    return chat


def _validation(flags: Namespace, recipe: Recipe, shard_size: int) -> tuple[float, int]:
    for choice in (flags, recipe):
        if choice.val_fraction is not None or choice.val_tokens is not None:
            return choice.val_fraction or 0.0, choice.val_tokens or 0
    return (0.0, shard_size) if recipe.val_is_first_shard else (_VAL_FRACTION, 0)


def _no_train_advice(flags: Namespace, recipe: Recipe, val_tokens: int, tokens: int) -> str:
    fault = f"all {tokens:,} tokens would go to val, and none to train"
    if not val_tokens:
        return f"{fault}. Set --val-fraction 0, or cut text files into documents with --separator"
    smaller = short(10 ** max(len(str(tokens)) - 2, 0))
    if recipe.val_is_first_shard and flags.val_tokens is None:
        return f"{fault}, since val is the first shard. Set --shard-size {smaller}, or --val-tokens"
    return f"{fault}. Set a smaller --val-tokens, such as {smaller}"


def _default_folder(flags: Namespace, name: str, settings: dict[str, Any]) -> str:
    """The same command gets the same folder, and another command another."""
    tokenizer = settings["tokenizer"]["name"]
    folder = f"shards/{name}-{_plain(tokenizer.rpartition('/')[2])}"
    is_plain_recipe = flags.sources[0] in RECIPES and len(flags.sources) == 1
    is_varied = any(getattr(flags, key) not in (None, False) for key in _VARIATIONS)
    is_varied |= 0 in (flags.val_fraction, flags.val_tokens)
    if is_plain_recipe and not is_varied and tokenizer in ("gpt2", "llama3"):
        return folder
    sources = [
        os.path.abspath(source) if ":" not in source else without_secrets(source)
        for source in ([flags.input or ""] if is_plain_recipe else flags.sources)
        if source
    ]
    decisive = {key: value for key, value in settings.items() if value and key != "on_error"}
    digest = xxhash.xxh3_64_hexdigest(json.dumps([sources, decisive], sort_keys=True).encode())
    return f"{folder}-{digest[:6]}"


def _check_apart(out: str, sources: list[str]) -> None:
    for source in sources:
        if os.path.isdir(source) and os.path.isdir(out) and os.path.samefile(source, out):
            raise ShardmillError(f"--out {out} is also a source: give the shards their own folder")


def _piece_bytes(files: list[InputFile], max_tokens: int | None) -> int:
    size = sum(file.size for file in files)
    return piece_bytes_for(min(size, max_tokens * _BYTES_PER_TOKEN) if max_tokens else size)
