"""Datasets on the Hugging Face Hub, pinned to a commit."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from shardmill.console import say
from shardmill.errors import ShardmillError
from shardmill.text.files import InputFile, without_secrets
from shardmill.text.listing import data_among
from shardmill.text.retries import PASSING_STATUSES, Transient, requested_wait, retried

_REPO = r"(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
_DATASET = re.compile(
    rf"hf:{_REPO}(?:@(?P<revision>[^:]+))?(?::(?P<config>[^:]*)(?::(?P<split>[^:]+))?)?"
)
_FILES = re.compile(
    rf"hf://datasets/{_REPO}(?:@(?P<revision>refs/(?:convert|pr)/\w+|[^/]+))?(?:/(?P<path>.*))?"
)


def hub_inputs(repo: str, pattern: str, revision: str | None = None) -> list[InputFile]:
    """The files of a Hub dataset that match a glob, sorted by path."""
    from fsspec.utils import glob_translate

    folder = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
    matches = re.compile(glob_translate(pattern)).match
    with _explained(repo):
        commit = _commit_of(repo, revision)
        files = _list_files(
            repo, commit, folder, recursive="/" in pattern[len(folder) + 1 :] or "**" in pattern
        )
    found = [files[path] for path in sorted(files) if matches(path)]
    if not found:
        raise ShardmillError(f"no file of the Hub dataset {repo} matches {pattern}")
    return found


def dataset_inputs(source: str) -> list[InputFile]:
    """Resolve hf:org/name[@revision][:config[:split]], or hf://datasets/org/name/glob."""
    if (match := _FILES.fullmatch(source)) and match["path"]:
        if not match["path"].endswith("/"):
            return hub_inputs(match["repo"], match["path"], match["revision"])
        below = hub_inputs(match["repo"], match["path"] + "**", match["revision"])
        root = f"hf://datasets/{match['repo']}@{below[0].version}/{match['path']}"
        return data_among(below, root, source)
    match = match or _DATASET.fullmatch(source)
    if not match:
        raise ShardmillError(f"{source}: write a Hub dataset as hf:org/name[:config[:split]]")
    repo, config, split = (match.groupdict().get(key) for key in ("repo", "config", "split"))
    assert repo
    with _explained(repo):
        commit = _commit_of(repo, match["revision"])
        paths = _pick_split(_files_by_split(repo, commit, config or None), split, source)
        folder = os.path.commonpath([os.path.dirname(path) for path in paths])
        files = _list_files(repo, commit, folder, recursive=True)
    return [files[path] for path in paths]


def request_for(path: str) -> tuple[str, dict[str, str]]:
    """The URL of a Hub file, and the headers that only the Hub itself may see."""
    from huggingface_hub import constants, get_token

    match = _FILES.fullmatch(path)
    assert match, "only this module makes hf:// paths"
    url = (
        f"{_endpoint()}/datasets/{match['repo']}/resolve/{match['revision']}/{quote(match['path'])}"
    )
    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    return url, {"Authorization": f"Bearer {token}"} if token else {}


def _endpoint() -> str:
    from huggingface_hub import constants

    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


def _api() -> Any:
    from huggingface_hub import HfApi

    return HfApi(endpoint=_endpoint())


def _commit_of(repo: str, revision: str | None) -> str:
    """huggingface_hub retries a listing by itself, but not this call."""
    from huggingface_hub.errors import HfHubHTTPError

    def ask() -> str:
        try:
            return _api().dataset_info(repo, revision=revision, expand=["sha"], timeout=30).sha
        except HfHubHTTPError as error:
            status, headers = error.response.status_code, error.response.headers
            if status in PASSING_STATUSES:
                raise Transient(f"HTTP {status}", requested_wait(headers)) from None
            raise
        except Exception as error:
            # By name, since its releases differ in which HTTP client they use.
            if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
                raise Transient(f"no answer from {without_secrets(_endpoint())}") from None
            raise

    return retried(ask, f"the Hub dataset {repo}", first_contact=True)


def _list_files(repo: str, commit: str, folder: str, recursive: bool) -> dict[str, InputFile]:
    from huggingface_hub.errors import EntryNotFoundError

    entries = _api().list_repo_tree(
        repo, folder or None, recursive=recursive, revision=commit, repo_type="dataset"
    )
    try:
        return {
            entry.path: InputFile(f"hf://datasets/{repo}@{commit}/{entry.path}", entry.size, commit)
            for entry in entries
            if hasattr(entry, "size")
        }
    except EntryNotFoundError:
        return {}


def _files_by_split(repo: str, commit: str, config: str | None) -> dict[str, list[str]]:
    """Leave configs and splits to `datasets`, which defines how a card and file names set them."""
    import datasets

    # By its bare name, `datasets` would take a local folder of that name and never ask the Hub.
    repo_path = f"hf://datasets/{repo}" if os.path.exists(repo) else repo
    # It would also report each look-up to a host other than the endpoint.
    reports = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        builder = datasets.load_dataset_builder(repo_path, config, revision=commit)
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = reports
    splits = {}
    for split, urls in (builder.config.data_files or {}).items():
        matches = [_FILES.fullmatch(url) for url in urls]
        if not all(match and match["repo"] == repo for match in matches):
            raise ShardmillError(
                f"the card of the Hub dataset {repo} names files that lie elsewhere. "
                "Give their addresses as sources"
            )
        splits[str(split)] = [match["path"] for match in matches if match]
    return splits


def _pick_split(splits: dict[str, list[str]], split: str | None, source: str) -> list[str]:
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


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except ShardmillError:
        raise
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on its page, then run `hf auth login` or set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        problem = "was not found. Check the name; if it is private, set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = "has no such revision. Give a branch, tag or commit"
    except Exception as error:  # `datasets` and the HTTP client share no narrower base class
        reason = " ".join(str(error).split("\nExample of usage")[0].split())[:400]
        problem = f"cannot be listed at {without_secrets(_endpoint())}: {reason or repr(error)}"
        if reason.startswith(("BuilderConfig", "Config name is missing")):
            problem = f"needs one of its configs, as hf:{repo}:CONFIG. {reason}"
    else:
        return
    raise ShardmillError(f"the Hub dataset {repo} {problem}")
