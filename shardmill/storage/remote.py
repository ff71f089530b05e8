"""A remote file of a known size, to be read at random."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardmill.errors import ShardmillError
from shardmill.storage.files import InputFile

if TYPE_CHECKING:
    from shardmill.storage.folder import Folder


@dataclass(frozen=True)
class RemoteFile:
    """A file that should have this size. Nothing is asked until it is read."""

    folder: "Folder"
    name: str
    size: int

    def __str__(self) -> str:
        return self.folder.path(self.name)

    def pin(self) -> InputFile:
        if (file := self.folder.pin(self.name)) is None:
            raise ShardmillError(f"{self} is missing, or access to it is denied. Copy it again")
        if file.size != self.size:
            raise ShardmillError(
                f"{self} has {file.size:,} bytes and should have {self.size:,}: it was cut off, "
                "or changed while in use. Copy or make it again"
            )
        return file

    def read(self, start: int, stop: int) -> bytes:
        self.pin()
        return self.folder.read(self.name, start, stop)
