"""Samples the distinct texts of one side, and keeps their features in a temporary file.

Each text has a *key*, which is a hash that its copies share. The sample is the texts with the
lowest keys. So it is uniform, has no copies, and does not depend on the order of reading.
"""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from shardmill.ops.classifier.features import Features, features_of, scales_of
from shardmill.ops.curate.table import batch_slices
from shardmill.ops.curate.workspace import Texts

MOST_EXAMPLES = 200_000
MOST_BYTES = 500_000_000  # of features, which take about as much room as their text

_ROW = np.dtype([("key", "<u8"), ("size", "<i8"), ("scale", "<f8")])  # `size` is in bytes
_ENTRY = np.dtype(np.uint32)
_BATCH_BYTES = 1 << 20
_NO_CUTOFF = 1 << 64


class Examples:
    """The examples of one side, in the order of their keys.

    Attributes:
        left_out: The number of texts that are not examples, by reason.
    """

    def __init__(self) -> None:
        self.left_out: Counter[str] = Counter()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._rows = np.zeros(0, _ROW)  # one for each text in the file

    def __len__(self) -> int:
        return len(self._rows)

    def close(self) -> None:
        self._file.close()

    def read(self, texts: Iterable[str], good: "Examples | None" = None) -> None:
        """Take a sample of `texts`. Leave out those that are among the `good` examples."""
        good_keys = good._keys() if good else set()
        keys, cutoff = set[int](), _NO_CUTOFF
        batch, size = dict[int, bytes](), 0
        for text in texts:
            key = _key_of(text)
            if key >= cutoff:
                self.left_out["not sampled"] += 1
            elif key in good_keys:
                self.left_out["also good"] += 1
            elif key in keys:
                self.left_out["repeated"] += 1
            else:
                keys.add(key)
                batch[key] = text.encode()
                size += len(batch[key])
            if size >= _BATCH_BYTES:
                self._append(batch)
                batch, size = {}, 0
                if len(self) > 2 * MOST_EXAMPLES or self._file.tell() > 2 * MOST_BYTES:
                    cutoff = self._keep_lowest()
                    keys = self._keys()
        self._append(batch)
        self._keep_lowest()

    def batches(self) -> Iterator[tuple[slice, Features, np.ndarray]]:
        """Yield some of the examples at a time: their numbers, their features and their scales."""
        edges = np.append(0, np.cumsum(self._rows["size"] // _ENTRY.itemsize))
        self._file.seek(0)
        for rows in batch_slices(edges[:-1]):
            own_edges = edges[rows.start : rows.stop + 1] - edges[rows.start]
            entries = np.empty(own_edges[-1], _ENTRY)
            self._file.readinto(entries.data)
            yield rows, Features(entries, own_edges), self._rows["scale"][rows]

    def _append(self, texts: dict[int, bytes]) -> None:
        features = features_of(Texts.join(texts.values()))
        self._file.write(features.entries.data)
        rows = np.empty(len(texts), _ROW)
        rows["key"] = list(texts)
        rows["size"] = np.diff(features.edges) * _ENTRY.itemsize
        rows["scale"] = scales_of(*features)
        self._rows = np.concatenate([self._rows, rows])

    def _keys(self) -> set[int]:
        return set(self._rows["key"].tolist())

    def _keep_lowest(self) -> int:
        """Copy the texts with the lowest keys to a new file, in order, up to the limits.

        Return the lowest key that did not fit.
        """
        keys, sizes = self._rows["key"], self._rows["size"]
        order = np.argsort(keys)
        count = min(MOST_EXAMPLES, int(np.cumsum(sizes[order]).searchsorted(MOST_BYTES, "right")))
        self.left_out["not sampled"] += len(self) - count
        kept, starts = order[:count], np.cumsum(sizes) - sizes
        self._file.flush()
        with self._file as before:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            for start, size in zip(starts[kept], sizes[kept], strict=True):
                self._file.write(os.pread(before.fileno(), size, start))
        self._rows = self._rows[kept]
        return int(keys[order[count]]) if count < len(keys) else _NO_CUTOFF


def _key_of(text: str) -> int:
    """Hash a text without its case and white space, since the model can barely see those."""
    return xxhash.xxh3_64_intdigest(text.casefold().encode().translate(None, b" \t\r\n"))
