"""Which vocabulary some shards are in, how sure that is, and what parts their documents."""

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property

from shardmill.errors import ShardmillError
from shardmill.shards.delimiters import Delimiters
from shardmill.shards.formats.llmc import UNKNOWN_FINGERPRINT
from shardmill.shards.manifest import TOKENIZER
from shardmill.shards.sample import Sample
from shardmill.shards.shard import Record, Shard
from shardmill.shards.shard_set import ShardSet
from shardmill.tokenizer import Tokenizer, TokenizerLike, load_tokenizer
from shardmill.tokenizer.known import KNOWN, KnownVocabulary
from shardmill.tokenizer.load import possible_delimiters, read_tokenizer


@dataclass(frozen=True)
class Hints:
    """What the user says of the shards."""

    tokenizer: TokenizerLike | None = None
    delimiter: str | int | None = None  # a name, an id, or "none"
    side: str | None = None
    flag: str = "--tokenizer"  # what to call `tokenizer` in a message


@dataclass(frozen=True)
class Identity:
    delimiters: Delimiters
    basis: str = "unknown"  # or manifest, stamp, given, metadata, magic, guess
    name: str | None = None
    fingerprint: str | None = None
    vocab_size: int | None = None
    source: Tokenizer | Record | str | None = None  # where the tokenizer can be had
    doubt: str = ""  # why the vocabulary is not certain, or the tokenizer not at hand
    lacks_delimiter: bool = False  # the data shows none, and nobody said that it has none

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self.source, Record):
            folder = self.source.meta_dir / TOKENIZER
            return read_tokenizer(folder.read_if_present, folder.location, self.name or TOKENIZER)
        if self.source is None:
            raise ShardmillError(self.doubt)
        return self.source if isinstance(self.source, Tokenizer) else load_tokenizer(self.source)


def identify(shards: ShardSet, hints: Hints) -> Identity:
    stated = _stated(shards)
    given = _load_given(hints, stated)
    if stated is None or (stated.fingerprint is None and given):
        found = _from_data(shards, hints, given)
        return (
            found
            if stated is None
            else replace(found, delimiters=stated.delimiters, lacks_delimiter=False)
        )
    if given is not None and given.fingerprint != stated.fingerprint:
        raise ShardmillError(
            f"{shards.path} is not in {given.name}'s vocabulary: its {stated.basis} says "
            f"{stated.name or f'one of {stated.vocab_size:,} ids'}. Correct or drop {hints.flag}"
        )
    _check_marks(shards, stated, hints, given)
    if given is not None:
        return replace(stated, name=stated.name or given.name, source=given)
    size = f"{stated.vocab_size:,} ids" if stated.fingerprint else "no known name"
    doubt = (
        f"{shards.path} is in a vocabulary of {size}, whose tokenizer is not beside it: "
        f"give it with {hints.flag}"
    )
    return replace(stated, doubt=doubt)


def _check_marks(shards: ShardSet, stated: Identity, hints: Hints, given: Tokenizer | None) -> None:
    delimiters, wanted = stated.delimiters, str(hints.delimiter)
    if given and hints.delimiter not in (None, "none"):
        wanted = str(given.delimiter)
    is_comparable = wanted == "none" or wanted.isdecimal()
    differs = is_comparable and wanted != str(delimiters.delimiter).lower()
    if differs or hints.side not in (None, delimiters.side):
        said = (
            "no delimiter"
            if delimiters.side == "none"
            else f"{delimiters.delimiter} {delimiters.side} them"
        )
        raise ShardmillError(
            f"the {stated.basis} of {shards.path} says that its documents have {said}: "
            "drop the flags that say otherwise"
        )


def _stated(shards: ShardSet) -> Identity | None:
    """What manifests or stamps say. All shards must say the same."""
    first = _stated_by(shards.shards[0])
    for shard in shards.shards[1:] if shards.manifest is None else ():
        other = _stated_by(shard)
        said = [found and (found.fingerprint, found.delimiters) for found in (first, other)]
        is_implied = [found is None or _known(found.fingerprint) for found in (first, other)]
        if said[0] != said[1] and not (None in said and all(is_implied)):
            raise ShardmillError(
                f"{shards.path} mixes vocabularies: {shards.shards[0].name} and {shard.name} "
                "differ. Keep each dataset in a folder of its own"
            )
    return first


def _stated_by(shard: Shard) -> Identity | None:
    if record := shard.record:
        manifest = record.manifest
        name, fingerprint, size = map(manifest.tokenizer.get, ("name", "fingerprint", "vocab_size"))
        delimiters = Delimiters.on_side(manifest.delimiter_side, manifest.delimiter)
        is_saved = f"{TOKENIZER}/tokenizer.json" in manifest.files
        known = _known(fingerprint)
        source = record if is_saved else known.name if known else None
        return Identity(delimiters, "manifest", name, fingerprint, size, source)
    if stamp := shard.stamp:
        delimiters, known = Delimiters(stamp.delimiter), _known(stamp.fingerprint)
        if stamp.fingerprint == UNKNOWN_FINGERPRINT:
            return Identity(delimiters, "stamp")
        name = known.name if known else None
        return Identity(delimiters, "stamp", name, stamp.fingerprint, stamp.vocab_size, name)
    return None


def _known(fingerprint: str | None) -> KnownVocabulary | None:
    return next((known for known in KNOWN if known.fingerprint == fingerprint), None)


def _load_given(hints: Hints, stated: Identity | None) -> Tokenizer | None:
    if hints.tokenizer is None:
        return None
    if hints.delimiter == "none":
        if isinstance(hints.tokenizer, Tokenizer):
            return hints.tokenizer
        return load_tokenizer(hints.tokenizer, delimiter=0)  # it is not used
    try:
        return load_tokenizer(hints.tokenizer, delimiter=hints.delimiter)
    except ShardmillError:
        if stated is None or hints.delimiter is not None:
            raise
        return load_tokenizer(hints.tokenizer, delimiter=stated.delimiters.delimiter)


def _from_data(shards: ShardSet, hints: Hints, given: Tokenizer | None) -> Identity:
    sample, basis = Sample(shards), "given"
    if given is None and (name := shards.shards[0].tokenizer_name):
        with contextlib.suppress(ShardmillError):
            given, basis = _load_given(replace(hints, tokenizer=name), None), "metadata"
    if given is None:
        return _without_tokenizer(sample, hints)
    if sample.largest >= given.vocab_size:
        raise ShardmillError(
            f"{shards.path} is not in {given.name}'s vocabulary: that has {given.vocab_size:,} "
            f"ids, and it holds {sample.largest_in_place}. Correct {hints.flag}"
            + sample.advice(hints.flag)
        )
    candidates = possible_delimiters(given) if hints.delimiter is None else [given.delimiter]
    bos_id = (
        given.special_tokens.get(given.bos_token or "")
        if given.bos_token != given.eos_token
        else None
    )
    delimiters = _marks(sample, hints, candidates, bos_id)
    about = (given.name, given.fingerprint, given.vocab_size)
    found = Identity(
        delimiters or Delimiters(), basis, *about, given, lacks_delimiter=delimiters is None
    )
    fits_magic = shards.format == "llmc" and given.dtype == shards.dtype
    if delimiters is None and fits_magic and _known(given.fingerprint) and sample.likely is None:
        return replace(
            found, delimiters=Delimiters(given.delimiter), lacks_delimiter=False
        )  # a long document
    return found


def _without_tokenizer(sample: Sample, hints: Hints) -> Identity:
    shards, likely = sample.shards, sample.likely
    by_magic = [
        k for k in KNOWN if shards.format == "llmc" and k.token_size == shards.dtype.itemsize
    ]
    known = next((k for k in KNOWN if likely and likely.spec == k.name), None)
    doubt = f"{shards.path} does not name its vocabulary"
    if by_magic and known != by_magic[0]:
        magic = by_magic[0]
        fits = sample.largest < magic.vocab_size
        fault = (
            f"never holds its delimiter {magic.delimiter}"
            if fits
            else f"is damaged or in another vocabulary: it holds {sample.largest_in_place}"
        )
        doubt = f"{shards.path} has the header of {magic.name} shards, but {fault}"
        known = magic if fits and likely is None else known
    doubt += f". Name the vocabulary with {hints.flag}{sample.advice(hints.flag)}"

    if hints.delimiter not in (None, "none") and not str(hints.delimiter).isdecimal():
        if known is None:
            raise ShardmillError(doubt)
        hints = replace(
            hints, delimiter=load_tokenizer(known.name, delimiter=hints.delimiter).delimiter
        )
    candidates = list(likely.delimiters) if likely else None
    if hints.delimiter not in (None, "none"):
        candidates = [int(str(hints.delimiter))]
    delimiters = _marks(sample, hints, candidates, likely.bos_id if likely else None)
    if known is None:
        return Identity(delimiters or Delimiters(), doubt=doubt, lacks_delimiter=delimiters is None)
    is_confirmed = [known] == by_magic and (likely is not None or hints.delimiter is not None)
    about = (known.name, known.fingerprint, known.vocab_size, known.name)
    if delimiters is None and [known] == by_magic:
        delimiters = Delimiters(known.delimiter)
    basis = "magic" if is_confirmed else "guess"
    return Identity(
        delimiters or Delimiters(), basis, *about, doubt, lacks_delimiter=delimiters is None
    )


def _marks(
    sample: Sample, hints: Hints, candidates: list[int] | None, bos_id: int | None
) -> Delimiters | None:
    if hints.delimiter == "none":
        return Delimiters()
    delimiters = sample.delimiters(candidates, bos_id)
    if delimiters is None or hints.side in (None, delimiters.side):
        return delimiters
    delimiter = (
        candidates[0] if delimiters.delimiter is None and candidates else delimiters.delimiter
    )
    return Delimiters.on_side(str(hints.side), delimiter)
