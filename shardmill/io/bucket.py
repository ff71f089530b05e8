from shardmill.errors import ShardmillError
from shardmill.io.folder import BucketFolder, parent_and_name  # noqa: F401  # MOVED: shardmill.io.folder.BucketFolder
from shardmill.shards.stream import Stream


class BucketStream(Stream):
    """Its extents name objects, and every read is a request."""

    def _fill(self, buffer: memoryview, number: int, offset: int) -> None:
        extent = self.extents[number]
        folder, name = parent_and_name(extent.path)
        data = folder.read(name, extent.offset + offset, extent.offset + offset + len(buffer))
        if len(data) != len(buffer):
            raise ShardmillError(f"{extent.path} is shorter than it should be: it was cut off")
        buffer[:] = data
