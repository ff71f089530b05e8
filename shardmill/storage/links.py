"""Stops a write or a delete from following a symbolic link out of an output folder.

A link to a file that is only replaced or deleted needs no check, since that affects only the link.
"""

import os
from collections.abc import Iterable

from shardmill.errors import ShardmillError
from shardmill.storage.folder import Folder, is_remote, shown


def refuse_links(folder: Folder, names: Iterable[str]) -> None:
    """Refuse if any of these names in `folder`, which are about to be written into, is a link."""
    if is_remote(folder.location):
        return
    for path in map(folder.path, names):
        if os.path.islink(path):
            raise ShardmillError(
                f"{shown(path)} is a link, and nothing is written or deleted through one. Remove "
                "the link, or put what it leads to in its place. To use another disk, make the "
                "whole output folder a link"
            )


def refuse_links_below(parent: Folder, name: str) -> None:
    """Refuse a work folder that is a link or holds one, since its files are written in place."""
    refuse_links(parent, [name])
    for location, folders, files in os.walk(parent.path(name)):
        refuse_links(Folder(location), [*folders, *files])
