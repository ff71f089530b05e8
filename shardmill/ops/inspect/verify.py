"""`verify` reads a whole dataset, and names every file that is damaged."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from shardmill.calls import Facts, operation
from shardmill.console import Progress, plural, say
from shardmill.errors import ShardmillError, named
from shardmill.ops.from_shards import READ_TOKENS, check_ids
from shardmill.ops.inspect.options import VerifyOptions
from shardmill.shards.add_checksums import add_block_checksums
from shardmill.shards.documents import DocumentReader
from shardmill.shards.formats import FORMATS
from shardmill.shards.identity import Hints, Identity
from shardmill.shards.open import open_to_inspect
from shardmill.shards.shard_set import recorded_files
from shardmill.storage.folder import shown
from shardmill.storage.listed import check_file


@dataclass(frozen=True)
class Verdict(Facts):
    """What `verify` found. It is false if the dataset is damaged."""

    path: str
    sound: bool
    faults: list[str]  # one message for each damaged file
    checked: list[str]  # those of sizes, headers, checksums, ids and index that the shards allow
    tokens: int
    shards: int
    upgraded: bool  # whether block checksums were added

    def __bool__(self) -> bool:
        return self.sound


@operation(VerifyOptions)
def verify(options: VerifyOptions) -> Verdict:
    """Read a whole dataset, and return a verdict that is false if the dataset is damaged.

    Each fault is also printed on stderr as it is found. Shards that cannot even be opened, such as
    one that was cut short, raise a `ShardmillError`.

    >>> verdict = shardmill.verify("shards/web")
    >>> verdict.sound, verdict.faults, verdict.checked
    (True, [], ['sizes', 'headers', 'checksums', 'ids', 'index'])
    """
    reader, identity = open_to_inspect(options.path, Hints.of(options))  # checks headers and sizes
    shards = reader.shards
    faults = _find_faults(reader, identity)
    is_checked = {
        "sizes": True,
        "headers": bool(FORMATS[shards.format].magic),
        "checksums": all(shard.record for shard in shards.shards),
        "ids": identity.vocab_size is not None,
        "index": shards.has_index,
    }
    upgraded = False
    if options.upgrade and not faults:
        upgraded = add_block_checksums(shards)
    return Verdict(
        path=shards.path,
        sound=not faults,
        faults=faults,
        checked=[name for name in is_checked if is_checked[name]],
        tokens=reader.length,
        shards=len(shards.shards),
        upgraded=upgraded,
    )


def print_verdict(verdict: Verdict, options: VerifyOptions) -> int:
    if not verdict.sound:
        return 1  # the faults are on stderr already
    size = f"{plural(verdict.tokens, 'token')} in {plural(verdict.shards, 'shard')}"
    print(f"{verdict.path} is sound: {size}")
    print(f"  checked {', '.join(verdict.checked)}")
    if "checksums" not in verdict.checked:
        print("  there is no manifest with checksums, so a changed token may go unseen")
    if "ids" not in verdict.checked:
        advice = f"to check the ids, give it with {named('tokenizer')}"
        print(f"  it does not name its vocabulary: {advice}")
    if options.upgrade:
        print("  added block checksums" if verdict.upgraded else "  it has block checksums already")
    return 0


def _find_faults(reader: DocumentReader, identity: Identity) -> list[str]:
    """Run every check, and go on after one fails, so that all damaged files are named."""
    shards = reader.shards
    faults: list[str] = []

    def passes(check: Callable[..., None], *arguments: object) -> bool:
        try:
            check(*arguments)
        except ShardmillError as error:
            faults.append(str(error))
            say(f"error: {error}")
            return False
        return True

    # Each file's checksum is compared just before its tokens are read, so reads need no check.
    reader = replace(reader, shards=shards.unchecked())
    passes(_check_complete, reader, identity)
    manifests = {
        each.record.meta_dir: each.record.manifest for each in shards.shards if each.record
    }
    for folder, manifest in manifests.items():
        for name, checksum in manifest.files.items():
            passes(check_file, folder, name, checksum)
    with Progress("verify", reader.length, "tokens") as progress:
        for number, shard in enumerate(shards.shards):
            intact = [passes(check_file, *file) for file in recorded_files(shards.folder, shard)]
            if (record := shard.record) and record.entry.columns:
                name, checksum = record.entry.columns_name, record.entry.columns["xxh3"]
                passes(check_file, record.meta_dir, name, checksum)
            if all(intact):
                passes(_check_tokens, reader, identity, number)
            progress.advance(shard.tokens)
    return faults


def _check_complete(reader: DocumentReader, identity: Identity) -> None:
    """Check that no shard is missing, and that the vocabulary and any loss mask can be read."""
    shards = reader.shards
    if shards.gap:
        raise ShardmillError(f"{shown(shards.folder.path(shards.gap))} is missing")
    if identity.may_be_damaged:
        raise ShardmillError(identity.why_unknown)
    shards.mask  # noqa: B018  (reading another program's labels checks them)


def _check_tokens(reader: DocumentReader, identity: Identity, number: int) -> None:
    """Check a shard's ids against the vocabulary, and its index against its delimiters."""
    shards, delimiters = reader.shards, reader.delimiters
    first, last = shards.edges[number : number + 2]
    for start in range(first, last, READ_TOKENS):
        stop = min(start + READ_TOKENS, last)
        tokens = shards.tokens.read(start, stop)
        check_ids(shards, start, tokens, identity)
        if not shards.has_index:
            continue
        starts = shards.indexed_starts(start, stop) - start
        if shards.manifest is None or delimiters.side == "none":
            continue  # other programs' documents need not all have their delimiter
        if delimiters.bos_id is not None:
            wrong = starts[tokens[starts] != delimiters.bos_id]
        else:
            wrong = starts[(starts > 0) & (tokens[starts - 1] != delimiters.eos_id)]
        if len(wrong):
            raise ShardmillError(
                f"{shards.describe(start + int(wrong[0]))}: the index has a document begin here, "
                "but the delimiter is not there"
            )
