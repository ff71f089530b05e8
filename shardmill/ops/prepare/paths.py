"""Decides what `source` means: paths of files, the name of a recipe, or the rows themselves."""

import glob
import os
import re
from typing import Any

from shardmill.errors import ShardmillError, named
from shardmill.ops.prepare.default_folder import name_of_source
from shardmill.ops.prepare.options import PathList, PrepareOptions
from shardmill.ops.prepare.recipes import RECIPES, Recipe
from shardmill.readers.finding.walk import is_shard_folder
from shardmill.readers.formats import format_by_name

PATHS_OR_TEXTS_ADVICE = 'Give files as a list of Path objects, or texts as rows: {"text": ...}'

_REMOTE = re.compile(r"(hf:|[A-Za-z][A-Za-z0-9+]+://)\S+")
_PATH_LIKE = re.compile(r"[!-~]*|.*\S/\S.*|[/~].*")  # one ASCII word, or anything with folders
_LONGEST_PATH = 4096


def paths_in(source: Any) -> list[str] | None:
    """Return the paths that `source` names, or None if it holds the rows itself."""
    items = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(items, list | tuple) or not items:
        return None
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return None
    has_path_object = any(isinstance(item, os.PathLike) for item in items)
    if has_path_object or isinstance(source, str | PathList) or _are_paths(items):
        return [item if isinstance(item, str) else _never_a_recipe(item) for item in items]
    return None


def recipe_for(paths: list[str] | None, options: PrepareOptions) -> Recipe:
    """Return the recipe that `paths` names, or else a plain one that is named after the source."""
    recipe = RECIPES.get(paths[0]) if paths and len(paths) == 1 else None
    if options.version and not (recipe and recipe.has_versions):
        raise ShardmillError(f"{named('version')} is for the recipes fineweb and fineweb-edu")
    if options.input is not None and not recipe:
        raise ShardmillError(f"{named('input')} goes with one recipe, of: {', '.join(RECIPES)}")
    if paths is None:
        return Recipe("data")
    first = paths[0]
    if recipe and options.input is None and options.version is None and _may_be_text(first):
        raise ShardmillError(
            f"{first} is a recipe, and also a path in this folder. To read that path, write "
            f"./{first}. To read it as the recipe would, add {named('input', first)}. For the "
            "recipe's own files, run this in another folder"
        )
    return recipe or Recipe(name_of_source(first))


def _never_a_recipe(path: os.PathLike[str]) -> str:
    text = os.fsdecode(path)
    return f"./{text}" if text in RECIPES else text


def _are_paths(strings: list[str] | tuple[str, ...]) -> bool:
    """Return True for paths, and False for texts. Refuse a list that may be either."""
    if any("\n" in text or "\0" in text or len(text) > _LONGEST_PATH for text in strings):
        return False
    missing = [text for text in strings if not _exists(text)]
    if not missing or (len(strings) == 1 and strings[0] in RECIPES):
        return True
    if len(missing) < len(strings):
        fault = f"{next(filter(_exists, strings))!r} is a path, and {missing[0]!r:.80} is not"
    elif file := next(filter(format_by_name, strings), None):
        fault = f"there is no file {file!r:.80}"
    elif all(map(_PATH_LIKE.fullmatch, strings)) and any(strings):
        fault = f"there is no file or folder {next(filter(None, strings))!r:.80}"
    else:
        return False
    raise ShardmillError(
        f"source may be a list of paths or of texts: {fault}. {PATHS_OR_TEXTS_ADVICE}"
    )


def _exists(text: str) -> bool:
    """Whether a string is a URL, an existing path, or a glob that matches something."""
    path = os.path.expanduser(text) if text.startswith("~") else text
    is_pattern = " " not in text and glob.has_magic(text) and re.search(r"[./]", text)
    return bool(_REMOTE.fullmatch(text) or os.path.exists(path) or (is_pattern and glob.glob(path)))


def _may_be_text(path: str) -> bool:
    """Whether `path` exists, and is not a folder of shards."""
    return not is_shard_folder(os.listdir(path)) if os.path.isdir(path) else os.path.exists(path)
