"""The Hugging Face Hub. A dataset's file is read at one commit, and known by its content hash."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from shardmill.console import say_once
from shardmill.errors import ShardmillError
from shardmill.storage.files import InputFile
from shardmill.storage.home import hub_cache, move_hub_home
from shardmill.storage.retries import RETRY_STATUSES, StatusError, TransientError, retried
from shardmill.urls import without_secrets

_GATED = "is gated: accept its terms on its page, then run `hf auth login` or set HF_TOKEN"
REPO = r"(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
FILE_URL = re.compile(
    rf"hf://datasets/{REPO}(?:@(?P<revision>refs/(?:convert|pr)/\w+|[^/]+))?(?:/(?P<path>.*))?"
)


def url_and_token(path: str) -> tuple[str, str | None]:
    """The URL of a Hub file, and the token, which only the Hub itself may see."""
    repo, commit, name = _parts(path)
    url = f"{_endpoint()}/datasets/{repo}/resolve/{commit}/{quote(name)}"
    return url, None if urlsplit(url).username else _token()


def client_env(files: Sequence[InputFile]) -> dict[str, str]:
    """What a process on another machine needs, to read these files as this one does."""
    if not any(file.is_on_hub for file in files):
        return {}
    return {"HF_ENDPOINT": _endpoint()} | ({"HF_TOKEN": token} if (token := _token()) else {})


def commit_of(file: InputFile) -> str | None:
    return _parts(file.path)[1] if file.is_on_hub else None


def update_inputs(
    files: Sequence[InputFile], recorded: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Move recorded Hub files to the commits of `files`, so that only their content can differ."""
    # One file may be an input at two commits, so its own path comes first.
    current = {file.path: file for file in files if file.is_on_hub}
    by_name = {_parts(path)[::2]: file for path, file in current.items()}

    def updated(entry: dict[str, Any]) -> dict[str, Any]:
        if not entry["path"].startswith("hf:"):
            return entry
        (repo, commit, name), version = _parts(entry["path"]), entry["version"]
        if not (file := current.get(entry["path"]) or by_name.get((repo, name))):
            return entry
        if version != file.version:
            say_once(f"{repo} has changed on the Hub. Its earlier files are at {repo}@{commit}")
        return entry | {"path": file.path}

    return list(map(updated, recorded))


def _parts(path: str) -> tuple[str, str, str]:
    """The repository, the commit, and the file's name there."""
    match = FILE_URL.fullmatch(path)
    assert match, "only this module makes hf:// paths"
    return match["repo"], match["revision"], match["path"]


def _token() -> str | None:
    from huggingface_hub import constants, get_token

    return None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()


def _endpoint() -> str:
    from huggingface_hub import constants

    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


def resolve_revision(repo: str, revision: str | None) -> str:
    """The commit of a dataset's branch or tag."""
    about = {"revision": revision, "expand": ["sha"], "timeout": 30}
    return _ask(repo, lambda api: api.dataset_info(repo, **about)).sha


def pinned(url: str) -> str:
    """The same file or folder at a commit."""
    match = FILE_URL.fullmatch(url)
    if not match:
        raise ShardmillError(f"{url}: write shards on the Hub as hf://datasets/org/name[/folder]")
    with explained(match["repo"]):
        commit = resolve_revision(match["repo"], match["revision"])
    return f"hf://datasets/{match['repo']}@{commit}/{match['path'] or ''}".rstrip("/")


def _ask(repo: str, call: Callable[[Any], Any]) -> Any:
    """huggingface_hub retries only the later pages of a listing by itself."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    def ask() -> Any:
        try:
            return call(HfApi(endpoint=_endpoint()))
        except HfHubHTTPError as error:
            status, headers = error.response.status_code, error.response.headers
            if status in RETRY_STATUSES:
                raise StatusError(status, headers, by_hub=True) from None
            raise
        except Exception as error:
            # By name, since its releases differ in which HTTP client they use.
            if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
                raise TransientError(f"no answer from {without_secrets(_endpoint())}") from None
            raise

    return retried(ask, f"the Hub dataset {repo}", first_contact=True)


def list_files(repo: str, commit: str, folder: str, recursive: bool) -> dict[str, InputFile]:
    """The files in a folder of a dataset, by their names in the repository."""
    return _tree(repo, commit, folder, recursive)[0]


def list_folder(url: str) -> tuple[dict[str, InputFile], list[str]]:
    """The files and the subfolders at a `pinned` address, by their names there."""
    repo, commit, folder = _parts(url)
    with explained(repo):
        files, subfolders = _tree(repo, commit, folder, recursive=False)
    by_name = {os.path.basename(path): file for path, file in files.items()}
    return by_name, sorted(map(os.path.basename, subfolders))


def _tree(
    repo: str, commit: str, folder: str, recursive: bool
) -> tuple[dict[str, InputFile], list[str]]:
    from huggingface_hub.errors import EntryNotFoundError

    where = {"recursive": recursive, "revision": commit, "repo_type": "dataset"}
    try:
        entries = _ask(repo, lambda api: list(api.list_repo_tree(repo, folder or None, **where)))
    except EntryNotFoundError:
        return {}, []
    files = {}
    for entry in entries:
        if hasattr(entry, "size"):
            content = entry.lfs.sha256 if entry.lfs else entry.blob_id
            if "*" in content:  # hidden from those who may not read the file
                raise ShardmillError(f"the Hub dataset {repo} {_GATED}")
            path = f"hf://datasets/{repo}@{commit}/{entry.path}"
            files[entry.path] = InputFile(path, entry.size, content)
    return files, [entry.path for entry in entries if entry.path not in files]


def model_file(repo: str, file: str, advice: str = "", optional: bool = False) -> Path | None:
    """A file of a Hub model, through the Hub's cache. None if the repository has no such file.

    Offline, a file that the cache has never heard of is an error, unless it is `optional`.
    `advice` ends the message of any error.
    """
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    with explained(repo, "model", f"its {file}", advice):
        cache = hub_cache(repo, file)
        try:
            return Path(hf_hub_download(repo, file, cache_dir=cache))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            response = getattr(error.__cause__, "response", None)
            if getattr(response, "status_code", None) == 404:  # a mirror, without the Hub's codes
                return None
            if optional or try_to_load_from_cache(repo, file, cache) is _CACHED_NO_EXIST:
                return None
            raise


@contextmanager
def explained(
    repo: str, kind: str = "dataset", wanted: str = "its files", advice: str = ""
) -> Iterator[None]:
    """Turn the Hub's refusals into messages that say what to do."""
    from huggingface_hub import errors

    move_hub_home()
    named = f"the Hub {kind} {repo}"
    # A model's name may as well be a mistyped folder.
    subject = f"{repo} is not a folder here, and the Hub" if kind == "model" else f"{repo}: the Hub"
    try:
        yield
    except ShardmillError:
        raise
    except errors.GatedRepoError:
        problem = f"{named} {_GATED}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        absent = f"{subject} has no such model" if kind == "model" else f"{named} was not found"
        problem = f"{absent} (a private one needs `hf auth login` or HF_TOKEN)"
    except errors.RevisionNotFoundError:
        problem = f"{named} has no such revision. Give a branch, tag or commit"
    except Exception as error:  # `datasets` and the HTTP client share no narrower base class
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        reason = " ".join(str(cause or error).split("\nExample of usage")[0].split())[:400]
        where = without_secrets(_endpoint())
        problem = f"{subject} did not give {wanted} at {where} ({reason or repr(error)})"
        if reason.startswith(("BuilderConfig", "Config name is missing")):
            problem = f"{named} needs one of its configs, as hf:{repo}:CONFIG. {reason}"
    else:
        return
    raise ShardmillError(f"{problem}. {advice}" if advice else problem)
