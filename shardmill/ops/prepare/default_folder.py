"""The names that prep chooses: of its shards, and of its folder if `--out` is not given.

A rerun finds its unfinished job by that folder's name. So these names must never change.
"""

import json
import os
import re
from typing import Any

import xxhash

from shardmill.ops.prepare.options import PrepareOptions
from shardmill.ops.prepare.recipes import DEFAULT_VERSION, Recipe
from shardmill.shards.manifest.manifest import VAL_FRACTION_GIVEN
from shardmill.urls import without_secrets

# If any of these is given, even with its default value, a recipe's folder gets a hash.
_READING = ("input", "text_field", "template", "separator", "encoding", "header", "quoting")
_WRITING = ("delimiter", "shard_size", "max_tokens", "val_fraction", "val_tokens")
_CHANGE_A_RECIPE = (*_READING, "where", "filter", "split_by", *_WRITING)
# A job that failed on a bad row resumes with --on-error skip. The other setting is newer than the
# names of some folders that it would change.
_NOT_HASHED = ("on_error", VAL_FRACTION_GIVEN)


def default_folder(
    recipe: Recipe, sources: list[str], settings: dict[str, Any], options: PrepareOptions
) -> str:
    """Return shards/NAME-TOKENIZER-HASH. The same call gets the same folder, and another a new one.

    A recipe with no other options needs no hash, as in shards/fineweb10B-gpt2.
    """
    name, tokenizer = recipe.name, settings["tokenizer"]["name"]
    if recipe.has_versions:
        name += options.version or DEFAULT_VERSION
    folder = f"shards/{name}-{_safe_name(tokenizer.rpartition('/')[2])}"
    is_changed = any(getattr(options, each) is not None for each in _CHANGE_A_RECIPE)
    is_changed = is_changed or options.chat or options.ignore_splits or bool(options.columns)
    is_plain_recipe = not (sources or is_changed)
    if is_plain_recipe and tokenizer in ("gpt2", "llama3"):
        return folder
    hashed = {key: value for key, value in settings.items() if value and key not in _NOT_HASHED}
    digest = xxhash.xxh3_64_hexdigest(json.dumps([sources, hashed], sort_keys=True).encode())
    return f"{folder}-{digest[:6]}"


def name_of_source(source: str) -> str:
    """Return a short name for a source, such as "web" for "data/web/*.jsonl"."""
    source = without_secrets(source)
    if source.startswith("hf:") and not source.startswith("hf://"):
        source = re.split("[:@]", source.removeprefix("hf:"))[0]
    elif pattern := re.search(r"[^/]*[*?[]", source):
        source = source[: pattern.start()]
    file_name = os.path.basename(os.path.abspath(source))
    return _safe_name(file_name.lstrip(".").partition(".")[0])


def _safe_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("_.-")[:40] or "data"
