"""Lists the files of one source, which may be local, on the web or on the Hub."""

import contextlib
import glob
import os
import re
from typing import Any

from shardmill.checks import safe_location
from shardmill.console import say
from shardmill.errors import ShardmillError
from shardmill.readers.finding.data_files import Found, local_files, remote_files
from shardmill.storage.caches.home import hub_cache, library_cache
from shardmill.storage.files import InputFile, glob_root
from shardmill.storage.folder import remote_store
from shardmill.storage.inputs import local_file
from shardmill.storage.stores import hub
from shardmill.storage.stores.hub import HubStore
from shardmill.urls import is_url, without_secrets

_DATASET = re.compile(
    rf"hf:{hub.REPO}(?:@(?P<revision>[^:]+))?(?::(?P<config>[^:]*)(?::(?P<split>[^:]+))?)?"
)


def files_of(source: str) -> Found:
    """List a source's files. The result has no root if the user or a dataset's card named each."""
    safe_location(source)
    if source.startswith("hf:"):
        return _dataset_files(source)
    source = source.removeprefix("file://")
    if is_url(source):
        return _url_files(source)
    path = os.path.abspath(os.path.expanduser(source))
    if os.path.exists(path) and not os.path.isdir(path):
        return Found("", [local_file(path)], [])
    return local_files(source)


def _url_files(url: str) -> Found:
    files, shown = remote_store(url).find(url), without_secrets(url)
    if [file.path for file in files] == [shown]:
        return Found("", files, [])
    if not glob.has_magic(shown):
        return remote_files(files, shown.rstrip("/"), shown)
    if shown.endswith("*"):
        return remote_files(files, glob_root(shown), shown)
    return Found(glob_root(shown), files, [])


def hub_inputs(repo: str, pattern: str, revision: str | None = None) -> list[InputFile]:
    """List the files of a Hub dataset that match a glob, sorted by path."""
    at = f"@{revision.replace('/', '%2F')}" if revision else ""
    found = HubStore().find(f"hf://datasets/{repo}{at}/{pattern}")
    if not found:
        raise ShardmillError(f"no file of the Hub dataset {repo} matches {pattern}")
    return found


def _dataset_files(source: str) -> Found:
    """Resolve hf:org/name[@revision][:config[:split]], or hf://datasets/org/name/glob."""
    match = hub.FILE_URL.fullmatch(source) or _DATASET.fullmatch(source)
    if not match:
        raise ShardmillError(f"{source}: write a Hub dataset as hf:org/name[:config[:split]]")
    repo, revision = match["repo"], match["revision"]
    path, config, split = map(match.groupdict().get, ("path", "config", "split"))
    if path:
        is_folder = path.endswith("/")
        below = hub_inputs(repo, path + "**" if is_folder else path, revision)
        top = f"hf://datasets/{repo}@{hub.commit_of(below[0])}/"
        if is_folder:
            return remote_files(below, top + path, source)
        return Found(top + glob_root(path) if glob.has_magic(path) else "", below, [])
    store = HubStore()
    with hub.explained(repo):
        commit = store.commit(repo, revision)
        paths = _pick_split(_files_by_split(repo, commit, config), split, source)
        folder = os.path.commonpath([os.path.dirname(path) for path in paths])
        files = store.tree(repo, commit, folder, recursive=True)[0]
    return Found("", [files[path] for path in paths], [])


def names_hub_subset(source: str) -> bool:
    """Whether X names a config in hf:org/name:X, or a split in hf:org/name:config:X.

    This tells the config in hf:org/name:2023 from a weight. Other kinds of source give False.
    """
    match = _DATASET.fullmatch(source)
    if not match or not (match["config"] or match["split"]):
        return False
    repo, config, split = match["repo"], match["config"], match["split"]
    with hub.explained(repo):
        commit = HubStore().commit(repo, match["revision"])
        if split:
            return split in _files_by_split(repo, commit, config)
        return config in _ask_datasets("get_dataset_config_names", repo, revision=commit)


def _ask_datasets(function: str, repo: str, **keywords: Any) -> Any:
    """Call a function of `datasets`, which defines a Hub dataset's configs and splits."""
    import datasets
    from huggingface_hub import constants

    # Given the bare name, `datasets` would prefer a local folder of that name to the Hub.
    repo_path = f"hf://datasets/{repo}" if os.path.exists(repo) else repo
    cache = library_cache("datasets", datasets.config.HF_DATASETS_CACHE)
    changes = [
        # Download counts go to a host other than the endpoint that the user chose.
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        (datasets.config, "HF_DATASETS_CACHE", cache),
        (constants, "HF_HUB_CACHE", hub_cache()),
    ]
    with contextlib.ExitStack() as stack:
        for module, name, value in changes:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        return getattr(datasets, function)(repo_path, **keywords)


def _files_by_split(repo: str, commit: str, config: str | None) -> dict[str, list[str]]:
    """Return the paths of a config's files in the repository, by split."""
    builder = _ask_datasets("load_dataset_builder", repo, name=config or None, revision=commit)
    splits = {}
    for split, urls in (builder.config.data_files or {}).items():
        matches = [hub.FILE_URL.fullmatch(url) for url in urls]
        if not all(match and match["repo"] == repo for match in matches):
            raise ShardmillError(
                f"the card of the Hub dataset {repo} names files that lie elsewhere. "
                "Give their URLs as sources"
            )
        splits[str(split)] = [match["path"] for match in matches if match]
    return splits


def _pick_split(splits: dict[str, list[str]], split: str | None, source: str) -> list[str]:
    """Return the files of `split`. The default is the only split, or else train."""
    if split is None:
        split = next(iter(splits)) if len(splits) == 1 else "train"
        if others := [name for name in splits if name != split and split in splits]:
            say(f"{source}: reading the split {split}, and not {', '.join(others)}")
    if not splits.get(split):
        raise ShardmillError(
            f"{source} has no split {split!r}. "
            f"Name one as hf:org/name:config:split, from: {', '.join(splits)}"
        )
    return splits[split]
