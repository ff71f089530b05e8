"""Names the folder of a run that was given no --out, such that the same command finds it again.

The name is runs/WORDS-HASH. The hash is of the data and of the typed settings that affect what is
learned, so it is the same on any machine and wherever the shards lie. A fine-tune of local weights
adds their checksum.
"""

import glob
import json
import os
import re
from pathlib import Path

import xxhash

from shardmill.training.checkpoint.reading import checkpoint_folder, find_checkpoint
from shardmill.training.config.options import Settings
from shardmill.training.config.setting import OnResume
from shardmill.training.data.corpus import Corpus

_RUNS = Path("runs")


def default_folder(typed: Settings, corpus: Corpus, init_checksum: str | None) -> Path:
    """`typed` has --init as it was typed, and not yet as an absolute path."""
    weights = corpus.known_weights
    folder = _folder(typed, corpus, [weight / sum(weights) for weight in weights], init_checksum)
    if not corpus.lacks_weights:
        return folder
    existing = find_checkpoint(folder)
    if existing and existing.state.legacy.is_named_by_equal_shares:
        return folder
    return _folder(typed, corpus, ["by size", *weights], init_checksum)


def _folder(typed: Settings, corpus: Corpus, shares: list, init_checksum: str | None) -> Path:
    def hash_with(init: object) -> str:
        identity = typed.to_stored(OnResume.FIXED, OnResume.ADJUSTABLE)
        # Existing runs' names depend on these keys, whatever the kind of data.
        identity |= {"shards": corpus.identities, "text": shares, "tokenizer": corpus.vocabulary}
        if init:
            identity["init"] = init
        return xxhash.xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())[:8]

    words = [*corpus.names[:2], Path(typed.init or typed.model or "").name]
    name = re.sub(r"[^\w.]+", "-", "-".join(words))[:80].strip("-.")

    # The data or the weights may have been renamed, so look for a run by its ending alone.
    if init_checksum:
        ending = f"{hash_with(True)}-{init_checksum[:6]}"
        return min(_RUNS.glob(f"*-{ending}"), default=_RUNS / f"{name}-{ending}")
    folder = _RUNS / f"{name}-{hash_with(typed.init)}"
    if checkpoint_folder(folder):
        return folder
    if not typed.init:
        found = sorted(_RUNS.glob(f"*-{hash_with(None)}/checkpoints"))
        return found[0].parent if found else folder

    # --init is a Hub name, or local weights that are gone, which a resumed run does not need.
    found = sorted(_RUNS.glob(f"{glob.escape(name)}-{hash_with(True)}-*"))
    checkpoint = find_checkpoint(found[0]) if len(found) == 1 else None
    if checkpoint and checkpoint.state.settings.init == os.path.realpath(typed.init):
        return found[0]
    return folder
