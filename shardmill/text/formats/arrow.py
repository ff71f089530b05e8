"""Arrow's stream and file formats, in which `datasets.save_to_disk` and Feather write."""

from collections.abc import Iterator

import pyarrow as pa

from shardmill.text.content import Content
from shardmill.text.formats.columns import first_line, lost_rows, selector_for, to_rows
from shardmill.text.options import ReadOptions
from shardmill.text.rows import DamagedFile, Rows

_FILE_MAGIC = b"ARROW1\0\0"


def read(content: Content, options: ReadOptions | None) -> Iterator[Rows]:
    stream, done = content.as_file(), 0
    try:
        if content.head.startswith(_FILE_MAGIC):  # a file is a stream between magic and footer
            stream.read(max(content.head.find(b"\xff\xff\xff\xff"), len(_FILE_MAGIC)))
        reader = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
        select = None
        for batch in reader:
            batch.validate()
            select = select or selector_for(reader.schema, options, content.file.path)
            yield from to_rows(batch, select, done, content.position())
            done += len(batch)
    except DamagedFile as damage:
        yield lost_rows(damage.as_skip(), done, content.file.size)
    except (pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):
            raise
        problem = f"the Arrow data is truncated or damaged from here on ({first_line(error)})"
        yield lost_rows(DamagedFile(problem).as_skip(), done, content.file.size)
