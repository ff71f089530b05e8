"""Other programs' files, written as those programs write them."""

import csv
import gzip
import json
import struct

import numpy as np

from tests.commands import write_bare


def write_megatron(prefix, sequences, documents=None, dtype="<u2"):
    """`documents` is the index's last array: 0, and the sequence at which each document ends."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    np.concatenate(sequences).astype(dtype).tofile(f"{prefix}.bin")
    lengths = np.array([len(tokens) for tokens in sequences], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    documents = np.array(range(len(lengths) + 1) if documents is None else documents, "<i8")
    code = {"<u2": 8, "<i4": 4}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(documents))
    arrays = b"".join(array.tobytes() for array in (lengths, offsets, documents))
    prefix.with_name(f"{prefix.name}.idx").write_bytes(header + arrays)


def write_dolma(path, documents, dtype="<u2"):
    write_bare(path, np.concatenate(documents), dtype)
    ends = np.cumsum([len(tokens) for tokens in documents]).tolist()
    with gzip.open(path.with_suffix(".csv.gz"), "wt") as file:
        for row, edges in enumerate(zip([0, *ends], ends, strict=False)):
            csv.writer(file).writerow([*edges, f'id, "{row}"\n7,8', "a.json.gz", row + 1])


def write_datatrove(path, documents):
    write_bare(path, np.concatenate(documents))
    ends = np.cumsum([len(tokens) for tokens in documents]).astype("<u8")
    ends.tofile(f"{path}.index")


def with_offsets(items, config=b""):
    """A chunk of litData, or with the JSON of its columns a shard of MDS."""
    offsets = np.cumsum([4 * (len(items) + 2) + len(config), *map(len, items)]).astype("<u4")
    return struct.pack("<I", len(items)) + offsets.tobytes() + config + b"".join(items)


def write_litdata(folder, chunks, dtype="<u2", kind="no_header_tensor:20", **config):
    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for number, documents in enumerate(chunks):
        data = with_offsets([np.array(tokens, dtype).tobytes() for tokens in documents])
        name = f"chunk-0-{number}.bin"
        (folder / name).write_bytes(data)
        counts = {"chunk_size": len(documents), "dim": sum(map(len, documents))}
        entries.append({"chunk_bytes": len(data), **counts, "filename": name})
    config = {"compression": None, "data_format": [kind], "item_loader": "TokensLoader"} | config
    (folder / "index.json").write_text(json.dumps({"chunks": entries, "config": config}))


def in_rows(documents, length):
    tokens = np.concatenate(documents)
    return np.split(tokens, range(length, len(tokens), length))
