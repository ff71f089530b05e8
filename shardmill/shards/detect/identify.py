"""Works out which vocabulary some shards are in, how certain that is, and their delimiters."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shardmill.errors import SettingError, ShardmillError, spelled_as
from shardmill.shards.detect.delimiters import with_delimiters
from shardmill.shards.detect.sample import TokenSample
from shardmill.shards.documents import Delimiters
from shardmill.shards.formats.base import Shard, Vocabulary
from shardmill.shards.formats.llmc import IMPLIED
from shardmill.shards.identity import Basis, Hints, Identity
from shardmill.shards.manifest.manifest import TOKENIZER_DIR
from shardmill.shards.same_vocabulary import vocabularies_differ
from shardmill.shards.shard_set import ShardSet
from shardmill.tokenizer import Tokenizer, TokenizerLike, load_tokenizer
from shardmill.tokenizer.loading.delimiter import possible_delimiters, usual_delimiter


def identify(shards: ShardSet, hints: Hints) -> Identity:
    """Return what a manifest or a stamp states, or else what the hints and the tokens show."""
    if hints.delimiter == "none" and hints.side:
        raise SettingError(
            f"{hints.named('delimiter', 'none')} leaves nothing for "
            f"{hints.named('delimiter_side')}: drop one",
            f"{hints.prefix}delimiter",
        )
    stated = _stated(shards)
    given = _load_given(hints, stated)
    if stated:
        found = _reconcile(shards, hints, stated, given)
    else:
        found = _from_tokens(shards, hints, given)
    return replace(found, hints=replace(hints, tokenizer=given))


def _reconcile(
    shards: ShardSet, hints: Hints, stated: Identity, given: Tokenizer | None
) -> Identity:
    """Refuse hints that contradict what the shards state, and let the others fill in its gaps."""
    if given and vocabularies_differ(stated.fingerprint, given.fingerprint):
        own = stated.name or f"one of {stated.vocab_size:,} ids"
        raise ShardmillError(
            f"{shards.path} is not in {given.name}'s vocabulary: its {stated.basis} says {own}. "
            f"Correct or drop {hints.named('tokenizer')}"
        )
    size = f"{stated.vocab_size:,} ids" if stated.fingerprint else "no known name"
    why_unknown = (
        f"{shards.path} is in a vocabulary of {size}, whose tokenizer is not beside it: "
        f"give it with {hints.named('tokenizer', 'NAME')}"
    )
    stated = replace(stated, why_unknown=why_unknown)

    delimiters = stated.delimiters
    wanted = None if hints.delimiter == "none" else delimiters.delimiter
    if hints.names_delimiter:
        wanted = _delimiter_id(hints, lambda: given or stated.tokenizer)
    if wanted != delimiters.delimiter or hints.side not in (None, delimiters.side):
        setting = "delimiter_side" if wanted == delimiters.delimiter else "delimiter"
        raise ShardmillError(
            f"the {stated.basis} of {shards.path} says that its documents have "
            f"{delimiters.describe()}: drop {hints.named(setting)}"
        )

    if given is None:
        return stated
    if stated.fingerprint is None:
        found = _from_tokens(shards, replace(hints, delimiter="none", side=None), given)
        return replace(found, delimiters=delimiters)
    return replace(stated, name=stated.name or given.name, source=given)


def _delimiter_id(hints: Hints, tokenizer: Callable[[], TokenizerLike]) -> int:
    """Return the id of the user's delimiter. The tokenizer is loaded only to look up a name."""
    if str(hints.delimiter).isdecimal():
        return int(str(hints.delimiter))
    return load_tokenizer(tokenizer(), delimiter=hints.delimiter).delimiter


def _stated(shards: ShardSet) -> Identity | None:
    """Return what the shards' manifests or stamps state, which must be the same for all."""
    first = _stated_by(shards.shards[0])
    if shards.manifest is not None:
        return first
    for shard in shards.shards[1:]:
        if not _agree(first, _stated_by(shard)):
            raise ShardmillError(
                f"{shards.path} mixes vocabularies: {shards.shards[0].name} and {shard.name} "
                "differ. Keep each dataset in a folder of its own"
            )
    return first


def _agree(first: Identity | None, second: Identity | None) -> bool:
    """Compare two shards. One that states nothing goes only with llm.c's own vocabularies."""
    if first and second:
        return (first.fingerprint, first.delimiters) == (second.fingerprint, second.delimiters)
    stated = first or second
    return stated is None or _llmc_name(stated.fingerprint) is not None


def _stated_by(shard: Shard) -> Identity | None:
    if record := shard.record:
        manifest = record.manifest
        fingerprint = manifest.tokenizer["fingerprint"]
        is_saved = f"{TOKENIZER_DIR}/tokenizer.json" in manifest.files
        return Identity(
            Delimiters.on_side(manifest.delimiter_side, manifest.delimiter),
            basis="manifest",
            name=manifest.tokenizer["name"],
            fingerprint=fingerprint,
            vocab_size=manifest.tokenizer["vocab_size"],
            source=record if is_saved else _llmc_name(fingerprint),
        )
    if stamp := shard.stamp:
        name = _llmc_name(stamp.fingerprint)
        return Identity(
            Delimiters(bos_id=stamp.delimiter),
            basis="stamp",
            name=name,
            fingerprint=stamp.fingerprint,
            vocab_size=stamp.vocab_size,
            source=name,
        )
    return None


def _llmc_name(fingerprint: str | None) -> str | None:
    """Return "gpt2" or "llama3" for the two vocabularies that llm.c's headers imply, or None."""
    return next((v.name for v in IMPLIED.values() if v.fingerprint == fingerprint), None)


def _load_given(hints: Hints, stated: Identity | None) -> Tokenizer | None:
    """Load the user's tokenizer. It needs some delimiter to load, even if the shards have none."""
    if hints.tokenizer is None:
        return None
    if hints.delimiter == "none":
        if isinstance(hints.tokenizer, Tokenizer):
            return hints.tokenizer
        loaded = load_tokenizer(hints.tokenizer, delimiter=0)
        return load_tokenizer(loaded, delimiter=usual_delimiter(loaded) or 0)
    try:
        with spelled_as("delimiter", f"{hints.prefix}delimiter"):
            return load_tokenizer(hints.tokenizer, delimiter=hints.delimiter)
    except ShardmillError:
        if stated is None or hints.delimiter is not None:
            raise
        return load_tokenizer(hints.tokenizer, delimiter=stated.delimiters.delimiter)


def _from_tokens(shards: ShardSet, hints: Hints, given: Tokenizer | None) -> Identity:
    """Identify shards that state nothing, with the user's tokenizer or their metadata's, if any."""
    sample = TokenSample(shards)
    basis: Basis = "given"
    if given is None and (name := shards.shards[0].tokenizer_name):
        basis = "metadata"
        with contextlib.suppress(ShardmillError):
            given = _load_given(replace(hints, tokenizer=name), None)
    if given is None:
        return _without_tokenizer(sample, hints)
    if sample.largest >= given.vocab_size:
        raise ShardmillError(
            f"{shards.path} is not in {given.name}'s vocabulary: that has {given.vocab_size:,} "
            f"ids, and it holds {sample.describe_largest()}. Correct {hints.named('tokenizer')}"
            + sample.advice(hints)
        )

    ids = possible_delimiters(given) if hints.delimiter is None else [given.delimiter]
    bos_id = implied = None
    if given.bos_token != given.eos_token:
        bos_id = given.special_tokens.get(given.bos_token or "")
    has_llmc_header = shards.format == "llmc" and given.dtype == shards.dtype
    if has_llmc_header and not sample.likely and _llmc_name(given.fingerprint):
        implied = IMPLIED[given.dtype.itemsize].delimiter
    identity = Identity(
        Delimiters(),
        basis=basis,
        name=given.name,
        fingerprint=given.fingerprint,
        vocab_size=given.vocab_size,
        source=given,
    )
    return with_delimiters(identity, sample, hints, candidates=ids, bos_id=bos_id, implied=implied)


def _without_tokenizer(sample: TokenSample, hints: Hints) -> Identity:
    """Identify shards from their header and their ids alone."""
    shards, likely = sample.shards, sample.likely
    by_header = IMPLIED[shards.dtype.itemsize] if shards.format == "llmc" else None
    identity = _guess_vocabulary(sample, hints, by_header)

    ids = list(likely.delimiters) if likely else None
    if hints.names_delimiter:
        delimiter = _delimiter_id(hints, lambda: identity.tokenizer)
        limit = identity.vocab_size or np.iinfo(shards.dtype).max + 1
        if delimiter >= limit:
            raise ShardmillError(
                f"{hints.named('delimiter', delimiter)} is past the {limit:,} ids of {shards.path}"
            )
        ids = [delimiter]
    bos_id = likely.bos_id if likely else None
    implied = by_header.delimiter if by_header and by_header.name == identity.name else None
    return with_delimiters(identity, sample, hints, candidates=ids, bos_id=bos_id, implied=implied)


def _guess_vocabulary(sample: TokenSample, hints: Hints, by_header: Vocabulary | None) -> Identity:
    """Assume GPT-2 or Llama-3 if the ids fit. Any other vocabulary is only suggested."""
    shards, likely = sample.shards, sample.likely
    assumed = next((v for v in IMPLIED.values() if likely and likely.spec == v.name), None)
    why_unknown = f"{shards.path} does not name its vocabulary"
    may_be_damaged = False
    if by_header and assumed != by_header:
        fault = f"never holds its delimiter {by_header.delimiter}"
        may_be_damaged = sample.largest >= (by_header.vocab_size or 0)
        if may_be_damaged:
            fault = f"is damaged or in another vocabulary: it holds {sample.describe_largest()}"
        elif not likely and sample.could_be(by_header):
            assumed = by_header
        why_unknown += f": it has the header of {by_header.name} shards, but {fault}"
    elif shards.folder.stat("meta.pkl"):
        why_unknown += ": nanoGPT's meta.pkl is a pickle, which could run code, and is never opened"
    why_unknown += f". Name the vocabulary with {hints.named('tokenizer', 'NAME')}"
    why_unknown += sample.advice(hints)

    if assumed is None:
        return Identity(Delimiters(), why_unknown=why_unknown, may_be_damaged=may_be_damaged)
    is_confirmed = assumed == by_header and (likely is not None or hints.delimiter is not None)
    return Identity(
        Delimiters(),
        basis="magic" if is_confirmed else "guess",
        name=assumed.name,
        fingerprint=assumed.fingerprint,
        vocab_size=assumed.vocab_size,
        source=assumed.name,
        why_unknown=why_unknown,
    )
