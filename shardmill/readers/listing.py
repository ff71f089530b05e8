"""The files behind a URL: one, those of a folder, or those that match a glob."""

import functools
import glob
import posixpath
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from shardmill.io import storage
from shardmill.io.files import InputFile, is_web_url, without_secrets
from shardmill.io.retries import retried
from shardmill.readers.folders import is_hidden, is_our_output, pick_data, say_passed_over

_REQUESTS_AT_ONCE = 8


def remote_inputs(url: str) -> list[InputFile]:
    shown = without_secrets(url)
    files = _on_web(url) if is_web_url(url) else retried(lambda: _in_store(url), shown, True)
    if [file.path for file in files] == [shown]:
        return files
    is_glob = glob.has_magic(shown)
    root = posixpath.dirname(re.split(r"[*?[]", shown)[0]) if is_glob else shown.rstrip("/")
    return files if is_glob and not shown.endswith("*") else data_among(files, root, shown)


def data_among(files: list[InputFile], root: str, source: str) -> list[InputFile]:
    """Choose from all the files below a remote folder as from those of a local one."""
    parts_of = {file: tuple(file.path.removeprefix(root).strip("/").split("/")) for file in files}
    names: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in parts_of.values():
        for depth, name in enumerate(parts):
            names[parts[:depth]].add(name)
    outputs = {folder for folder, entries in names.items() if is_our_output(entries)}
    visible = [
        file
        for file, parts in parts_of.items()
        if not any(is_hidden(name) or parts[:depth] in outputs for depth, name in enumerate(parts))
    ]
    data, _ = pick_data(visible, root)
    say_passed_over(source, root, [file.path for file in set(files).difference(data)])
    return data


def _on_web(url: str) -> list[InputFile]:
    from shardmill.io import web

    def describe(address: str) -> InputFile:
        return retried(functools.partial(web.describe, address), without_secrets(address), True)

    shown = without_secrets(url)
    if "?" in url or not ("*" in shown or shown.endswith("/")):
        return [describe(url)]
    pattern = url + "*" if url.endswith("/") else url
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(describe, retried(lambda: web.links(pattern), shown, True)))


def _in_store(url: str) -> list[InputFile]:
    fs, path = storage.filesystem(url)
    # fsspec leaves the user and host out of the paths of some stores, such as SFTP.
    prefix = url[: url.rindex(path)] if path in url else url.partition("://")[0] + "://"
    with storage.explained(without_secrets(url)):
        fs.invalidate_cache()
        if glob.has_magic(path):
            found = fs.glob(path, detail=True)
        elif (info := fs.info(path))["type"] == "file":
            found = {path: info}
        else:
            found = fs.find(path, detail=True)
    return [
        storage.describe(prefix + name, info)
        for name, info in sorted(found.items())
        if info["type"] == "file" and not name.endswith("/")  # consoles mark folders with such keys
    ]
