"""Shards back to text, as JSON lines that appear only once all of them are written."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from shardmill.console import plural, report, say
from shardmill.errors import ShardmillError, named
from shardmill.ops.from_shards import decoded_documents
from shardmill.shards.detect.discover import split_by_name
from shardmill.shards.documents import DocumentReader
from shardmill.storage.atomic import sync_folder
from shardmill.storage.folder import Folder, is_remote, parent_and_name, shown
from shardmill.storage.links import refuse_links_below
from shardmill.storage.lock import locked
from shardmill.tokenizer import Tokenizer

_UNFINISHED = "UNFINISHED"
_UNFINISHED_TEXT = b"`shardmill convert --to jsonl` was stopped. Run it again.\n"


def write_jsonl(
    reader: DocumentReader, tokenizer: Tokenizer, dst: str, overwrite: bool, invalid_utf8: str
) -> None:
    """One file, or for a folder of shards a folder with a file for each split."""
    import orjson

    shards, (folder, name) = reader.shards, parent_and_name(dst)
    if reader.is_undivided:
        raise ShardmillError(f"{shards.path} has no documents to make lines of")
    if shards.gap:
        raise ShardmillError(f"{shards.path} lacks {shards.gap}. Copy it again")
    splits_of = {name: shards.splits}
    if not shards.is_single_file and not name.lower().endswith((".jsonl", ".json")):
        folder, splits_of = folder / name, {f"{split}.jsonl": (split,) for split in shards.splits}
    was_stopped = len(splits_of) > 1 and folder.read_if_present(_UNFINISHED) == _UNFINISHED_TEXT
    sources = set(map(os.path.realpath, shards.paths()))
    for name in filter(folder.stat, splits_of):
        if os.path.realpath(folder.path(name)) in sources:
            raise ShardmillError(f"{dst} is the source itself: write somewhere else")
        if not (overwrite or was_stopped):
            raise ShardmillError(
                f"{shown(folder.path(name))} exists. Add {named('overwrite', True)}"
            )

    # A single file opens as train, but what was held out must not come back as that.
    is_val_file = shards.is_single_file and split_by_name(shards.shards[0].name) == "val"
    lines, repaired = dict.fromkeys(splits_of, 0), 0
    with _created_together(folder, list(splits_of)) as files:
        for name, file in files.items():
            for split in splits_of[name]:
                label = "val" if is_val_file else split
                for number, utf8 in enumerate(decoded_documents(reader, tokenizer, split)):
                    text = str(utf8, "utf-8", "replace")
                    lines[name] += 1
                    repaired += "\ufffd" in text and text.encode() != utf8
                    if repaired and invalid_utf8 == "fail":
                        raise ShardmillError(
                            f"document {number:,} in the {split} split of {shards.path} has bytes "
                            "that are no whole character. If the vocabulary is right, add "
                            f"{named('invalid_utf8', 'replace')}"
                        )
                    file.write(orjson.dumps({"text": text, "split": label}) + b"\n")
    for name, count in lines.items():
        report(f"{shown(folder.path(name))}: {plural(count, 'document')}")
    if repaired:
        say(f"in {repaired:,} of them, bytes that are no whole character became U+FFFD")


@contextmanager
def _created_together(folder: Folder, names: list[str]) -> Iterator[dict[str, BinaryIO]]:
    """Files that get their names only when all are complete.

    A new folder on a disk appears whole. Elsewhere two names cannot appear at once, so a marker
    stands beside them in between. Old files go only once the new ones are complete.
    """
    path = Path(folder.location)
    is_new = len(names) > 1 and not is_remote(folder.location) and not os.path.lexists(path)
    is_marked = len(names) > 1 and not is_new
    is_replacing = is_marked and any(map(folder.stat, names))
    home, name = parent_and_name(path) if is_new else (folder, names[-1])
    refuse_links_below(home, f".{name}.converting")
    work = home / f".{name}.converting"
    drafts = work / "files"
    target = drafts / name if is_new or is_replacing else folder
    with locked(work, shown(home.path(name))):
        try:
            drafts.remove_tree()  # what a kill left
            drafts.write(_UNFINISHED, _UNFINISHED_TEXT)
            with ExitStack() as stack:
                yield {name: stack.enter_context(target.create(name, drafts)) for name in names}
                if is_marked and not is_replacing:
                    folder.write(_UNFINISHED, _UNFINISHED_TEXT, drafts)
            if is_replacing:
                drafts.move(_UNFINISHED, folder)
                folder.remove(names)  # or a new file might stand beside an old one
                for each in names:
                    target.move(each, folder)
            if is_marked:
                folder.remove([_UNFINISHED])
            elif is_new:
                os.rename(target.location, path)
                sync_folder(path.parent)
        finally:
            work.remove_tree()
