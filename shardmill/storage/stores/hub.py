"""The store for datasets on the Hugging Face Hub, and the download of a model's files.

A dataset's files are all read at one commit, and a file's version is its content hash.
"""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from shardmill.console import say_once
from shardmill.errors import ShardmillError
from shardmill.storage.caches.home import hub_cache, move_hub_home
from shardmill.storage.files import InputFile, glob_root, strong_etag
from shardmill.storage.stores import hub_links, retries
from shardmill.storage.stores.base import Listing, Store
from shardmill.storage.stores.http import HttpStore, link_of
from shardmill.storage.stores.retries import StatusError, is_transient
from shardmill.urls import without_secrets

if TYPE_CHECKING:
    from httpx2 import Request, Response

_GATED = "is gated: accept its terms on its page, then run `hf auth login` or set HF_TOKEN"
_NO_REVISION = "has no such revision. Give a branch, tag or commit"
_IF_PRIVATE = "(a private one needs `hf auth login` or HF_TOKEN)"
REPO = r"(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
_REVISION = r"(?P<revision>refs/(?:convert|pr)/[\w.-]+|[^/]+)"
FILE_URL = re.compile(rf"hf://datasets/{REPO}(?:@{_REVISION})?(?:/(?P<path>.*))?")


class _NoSuchFolder(ShardmillError):
    """The repository has nothing at that path."""


class HubStore(HttpStore):
    """Reads hf://datasets/org/name@commit/path. Only `find` and `pinned` take a branch or tag."""

    can_list = True
    _advice_if_denied = (
        "Accept the dataset's terms on its page, then run `hf auth login` or set HF_TOKEN"
    )
    _advice_if_rate_limited = "The Hub limits requests, and allows more with a token: set HF_TOKEN"

    join = Store.join

    def list_folder(self, address: str) -> Listing:
        repo, commit, folder = _parse_address(address)
        files, subfolders = self.tree(repo, commit, folder, recursive=False)
        by_name = {os.path.basename(path): file for path, file in files.items()}
        return by_name, sorted(map(os.path.basename, subfolders))

    def find(self, address: str) -> list[InputFile]:
        from fsspec.utils import glob_translate

        repo, revision, pattern = _parse_address(address)
        folder = glob_root(pattern)
        recursive = "/" in pattern[len(folder) + 1 :] or "**" in pattern
        files = self.tree(repo, self.commit(repo, revision), folder, recursive)[0]
        matches = re.compile(glob_translate(pattern)).match
        return [files[path] for path in sorted(files) if matches(path)]

    def commit(self, repo: str, revision: str | None) -> str:
        """Return the commit of a branch or tag, whose slashes may be written as %2F."""
        at = f"/revision/{quote(unquote(revision), safe='')}" if revision else ""
        with explained(repo):
            return self._api(repo, f"{_endpoint()}/api/datasets/{repo}{at}?expand=sha")[0]["sha"]

    def pinned(self, url: str) -> str:
        """Return the address of the same file or folder at a commit."""
        url = url.rstrip("/")
        if not FILE_URL.fullmatch(url):
            form = "hf://datasets/org/name[/folder]"
            raise ShardmillError(f"{url}: write shards on the Hub as {form}")
        repo, revision, path = _parse_address(url)
        return f"hf://datasets/{repo}@{self.commit(repo, revision)}/{path}".rstrip("/")

    def tree(self, repo: str, commit: str, folder: str, recursive: bool) -> Listing:
        """List a folder of a dataset. The names are paths from the repository's root."""
        below = f"/{quote(folder, safe='')}" if folder else ""
        url = f"{_endpoint()}/api/datasets/{repo}/tree/{commit}{below}?recursive={recursive}"
        files, subfolders = {}, []
        with explained(repo), contextlib.suppress(_NoSuchFolder):
            while url:
                entries, url = self._api(repo, url)
                for entry in entries:
                    if entry["type"] != "file":
                        subfolders.append(entry["path"])
                        continue
                    content_hash = (entry.get("lfs") or entry)["oid"]
                    if "*" in content_hash:  # the Hub masks it for users who may not read the file
                        raise ShardmillError(f"the Hub dataset {repo} {_GATED}")
                    path = f"hf://datasets/{repo}@{commit}/{entry['path']}"
                    files[entry["path"]] = InputFile(path, entry["size"], content_hash)
        return files, subfolders

    def resolve(self, address: str) -> str:
        resolve = super().resolve
        return hub_links.shared_link(self._link_key(address), lambda: resolve(address))

    def _api(self, repo: str, url: str) -> tuple[Any, str]:
        """Return a page of JSON and the next page's URL. HfApi is not used: it has no timeout."""
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise ShardmillError(f"the Hub dataset {repo} needs the Hub: unset HF_HUB_OFFLINE")
        address = f"hf://datasets/{repo}"

        def attempt() -> tuple[Any, str]:
            with self._get(address, url, {"Accept-Encoding": "gzip"}) as response:
                response.read()
            if is_transient(response.status_code):
                self._check_status(address, response)
            if not response.is_success:
                raise _refusal(repo, response)
            return response.json(), response.links.get("next", {}).get("url", "")

        return self.ask(f"the Hub dataset {repo}", attempt, is_lookup=True)

    def _url_of(self, address: str) -> str:
        repo, commit, name = _parse_address(address)
        return f"{_endpoint()}/datasets/{repo}/resolve/{commit}/{quote(name)}"

    def _get(
        self, address: str, url: str, headers: dict[str, str], **options: Any
    ) -> AbstractContextManager["Response"]:
        # Signed links need no token, which spares each range request a read of the token's file.
        if not self._is_signed(address, url) and (token := _token()):
            headers = headers | {"Authorization": f"Bearer {token}"}
        return super()._get(address, url, headers, is_private=True, **options)

    def _has_link(self, address: str) -> bool:
        """Always reuse a link. The Hub rate-limits requests for links, and its CDN does not."""
        return True

    def _forget_link(self, address: str, link: str) -> None:
        hub_links.withdraw(self._link_key(address), link)
        super()._forget_link(address, link)

    def _after_refused_link(self, status: int) -> None:
        """Retry with a new link: this one has expired, or the CDN had a brief fault."""
        raise StatusError(status, {})

    def _is_same_version(self, file: InputFile, response: "Response") -> bool:
        return True  # its address names a commit

    def _link_key(self, address: str) -> str:
        """Return the key under which processes with the same token share a file's link."""
        return hashlib.sha256(f"{self._url_of(address)} {_token()}".encode()).hexdigest()


def _refusal(repo: str, response: "Response") -> ShardmillError:
    """Explain a reply of the Hub's API. It answers 401 for a dataset that is absent or private."""
    dataset = f"the Hub dataset {repo}"
    code = response.headers.get("X-Error-Code")
    reason = response.headers.get("X-Error-Message", "")
    if code == "EntryNotFound":
        return _NoSuchFolder(f"{dataset} has no such folder")
    if code == "GatedRepo":
        return ShardmillError(f"{dataset} {_GATED}")
    if code == "RevisionNotFound":
        return ShardmillError(f"{dataset} {_NO_REVISION}")
    if code == "RepoNotFound" or (response.status_code == 401 and "credentials" not in reason):
        return ShardmillError(f"{dataset} was not found {_IF_PRIVATE}")
    answer = f"HTTP {response.status_code} {reason}".strip()
    return ShardmillError(f"{repo}: the Hub did not give its files at {_endpoint()} ({answer})")


def resolve_link(file: InputFile) -> str | None:
    """Return a Hub file's download link, for `reuse_link` on other machines."""
    if not file.is_on_hub:
        return None
    store = HubStore()
    return store.ask(file.path, lambda: link_of(file.address, store))


def reuse_link(file: InputFile, link: str | None) -> None:
    """Use a link from `resolve_link`, so that this process need not ask the Hub for one."""
    if link:
        link_of.offer(file.address, link)


def client_env(files: Sequence[InputFile]) -> dict[str, str]:
    """Return the environment that a process on another machine needs to read these files."""
    if not any(file.is_on_hub for file in files):
        return {}
    env = {"HF_ENDPOINT": _endpoint()}
    if token := _token():
        env["HF_TOKEN"] = token
    return env


def commit_of(file: InputFile) -> str | None:
    return _parse_address(file.path)[1] if file.is_on_hub else None


def update_inputs(
    files: Sequence[InputFile], recorded: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Rewrite a job's recorded inputs so that they differ from `files` only if their content does.

    A Hub file's path gets its present commit, and a stored ETag is normalized.
    """
    # One file may be an input at two commits, so a match by path wins over a match by name.
    current = {file.path: file for file in files if file.is_on_hub}
    by_name = {}
    for path, file in current.items():
        repo, _, name = _parse_address(path)
        by_name[repo, name] = file
    etags = {file.path: file.version for file in files if file.version.startswith('"')}

    def updated(entry: dict[str, Any]) -> dict[str, Any]:
        if entry["path"] in etags:
            return entry | {"version": strong_etag(entry["version"])}
        if not entry["path"].startswith("hf:"):
            return entry
        repo, commit, name = _parse_address(entry["path"])
        if not (file := current.get(entry["path"]) or by_name.get((repo, name))):
            return entry
        if entry["version"] != file.version:
            say_once(f"{repo} has changed on the Hub. Its earlier files are at {repo}@{commit}")
        return entry | {"path": file.path}

    return list(map(updated, recorded))


def _parse_address(path: str) -> tuple[str, str, str]:
    """Split an hf:// address into the repository, the revision, and the path inside it."""
    match = FILE_URL.fullmatch(path)
    assert match, "only this module makes hf:// paths"
    return match["repo"], match["revision"] or "", match["path"] or ""


def _token() -> str | None:
    from huggingface_hub import constants, get_token

    return None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()


def _endpoint() -> str:
    from huggingface_hub import constants

    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


def model_files(repo: str, revision: str | None, advice: str) -> tuple[str, list[str]]:
    """Return a Hub model's commit and its files' names. Offline, those are the cache's."""
    from huggingface_hub import constants, list_repo_files, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    with explained(repo, "model", advice=advice), disable_progress_bars():
        cache = hub_cache(repo, "config.json")
        # This also notes the revision's commit in the cache, for a later run that is offline.
        folder = snapshot_download(repo, revision=revision, cache_dir=cache, allow_patterns=[])
        commit = os.path.basename(folder)
        if constants.HF_HUB_OFFLINE:
            return commit, os.listdir(folder)
        return commit, list_repo_files(repo, revision=commit)


def model_file(
    repo: str, file: str, advice: str = "", optional: bool = False, revision: str | None = None
) -> Path | None:
    """Download a file of a Hub model into the Hub's cache. Return None if there is no such file.

    Offline, a file that the cache knows nothing of is an error, unless it is `optional`.
    `advice` ends the message of any error.
    """
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    with explained(repo, "model", f"its {file}", advice):
        cache = hub_cache(repo, file)
        try:
            return Path(hf_hub_download(repo, file, revision=revision, cache_dir=cache))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            response = getattr(error.__cause__, "response", None)
            if getattr(response, "status_code", None) == 404:  # a mirror sends no error code
                return None
            if optional or try_to_load_from_cache(repo, file, cache) is _CACHED_NO_EXIST:
                return None
            raise


@contextlib.contextmanager
def explained(
    repo: str, kind: str = "dataset", wanted: str = "its files", advice: str = ""
) -> Iterator[None]:
    """Turn the errors of huggingface_hub and `datasets` into messages that say what to do.

    `kind` is "dataset" or "model", `wanted` names what was asked for, and `advice` ends a message.
    """
    from huggingface_hub import errors

    from shardmill.storage.stores import http_client

    move_hub_home()
    repository = f"the Hub {kind} {repo}"
    # What was taken for a model's name may be a mistyped folder.
    subject = f"{repo} is not a folder here, and the Hub" if kind == "model" else f"{repo}: the Hub"
    try:
        with http_client.quietly(), _with_timeouts():
            yield
    except ShardmillError:
        raise
    except errors.GatedRepoError:
        problem = f"{repository} {_GATED}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        if kind == "model":
            problem = f"{subject} has no such model {_IF_PRIVATE}"
        else:
            problem = f"{repository} was not found {_IF_PRIVATE}"
    except errors.RevisionNotFoundError:
        problem = f"{repository} {_NO_REVISION}"
    except Exception as error:  # `datasets` and the HTTP client share no narrower base class
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        reason = " ".join(str(cause or error).split("\nExample of usage")[0].split())[:400]
        where = without_secrets(_endpoint())
        problem = f"{subject} did not give {wanted} at {where} ({reason or repr(error)})"
        if reason.startswith(("BuilderConfig", "Config name is missing")):
            problem = f"{repository} needs one of its configs, as hf:{repo}:CONFIG. {reason}"
    else:
        return
    raise ShardmillError(f"{problem}. {advice}" if advice else problem) from None


@contextlib.contextmanager
def _with_timeouts() -> Iterator[None]:
    """Stop huggingface_hub and `datasets` from waiting silently, or for ever, for an answer.

    They retry by themselves, and many of their requests have no timeout.
    """
    from huggingface_hub import get_session

    unanswered: list[float] = []  # when each request since the last response was sent

    def on_request(request: "Request") -> None:
        given = request.extensions["timeout"].items()
        request.extensions["timeout"] = {key: own or retries.SILENT_SECONDS for key, own in given}
        now = retries.monotonic()
        unanswered.append(now)
        silence = now - min(unanswered, default=now)
        if silence > retries.PATIENCE_SECONDS:
            raise TimeoutError("the server is silent")
        if silence > retries.DELAY_WORTH_A_NOTE:
            say_once(f"{without_secrets(_endpoint())}: the server is silent; trying again")

    ours: dict[str, Any] = {"request": on_request, "response": lambda _: unanswered.clear()}
    with contextlib.ExitStack() as stack:
        for event, hooks in get_session().event_hooks.items():
            hooks.append(ours[event])
            stack.callback(hooks.remove, ours[event])
        yield
