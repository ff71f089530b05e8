"""Which vocabulary some shards are in, how sure that is, and what separates their documents."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shardmill.console import say_once
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.shards.detect.sample import TokenSample
from shardmill.shards.documents import Delimiters
from shardmill.shards.formats import FORMATS
from shardmill.shards.formats.base import Shard
from shardmill.shards.formats.llmc import IMPLIED
from shardmill.shards.identity import Basis, Hints, Identity
from shardmill.shards.manifest.manifest import TOKENIZER_DIR
from shardmill.shards.shard_set import ShardSet
from shardmill.tokenizer import Tokenizer, TokenizerLike, load_tokenizer
from shardmill.tokenizer.loading.delimiter import possible_delimiters, usual_delimiter


def identify(shards: ShardSet, hints: Hints) -> Identity:
    """From a manifest or a stamp, with which the hints must agree, or else from the tokens."""
    if hints.delimiter == "none" and hints.side:
        raise SettingError(
            f"{named('src_delimiter', 'none')} leaves nothing for {named('src_delimiter_side')}: "
            "drop one",
            "src_delimiter",
        )
    stated = _stated(shards)
    given = _load_given(hints, stated)
    found = _confirmed(shards, hints, stated, given) if stated else _from_data(shards, hints, given)
    return replace(found, hints=replace(hints, tokenizer=given))


def _confirmed(
    shards: ShardSet, hints: Hints, stated: Identity, given: Tokenizer | None
) -> Identity:
    if given and stated.fingerprint not in (None, given.fingerprint):
        raise ShardmillError(
            f"{shards.path} is not in {given.name}'s vocabulary: its {stated.basis} says "
            f"{stated.name or f'one of {stated.vocab_size:,} ids'}. Correct or drop {hints.named('tokenizer')}"
        )
    size = f"{stated.vocab_size:,} ids" if stated.fingerprint else "no known name"
    why_unknown = (
        f"{shards.path} is in a vocabulary of {size}, whose tokenizer is not beside it: "
        f"give it with {hints.named('tokenizer')}"
    )
    stated = replace(stated, why_unknown=why_unknown)
    delimiter, side = stated.delimiters.delimiter, stated.delimiters.side
    wanted = None if hints.delimiter == "none" else delimiter
    if hints.names_delimiter:
        wanted = _delimiter_id(hints, lambda: given or stated.tokenizer)
    if wanted != delimiter or hints.side not in (None, side):
        said = "no delimiter" if side == "none" else f"{delimiter} {side} them"
        flag = named(hints.prefix + ("delimiter_side" if wanted == delimiter else "delimiter"))
        raise ShardmillError(
            f"the {stated.basis} of {shards.path} says that its documents have {said}: drop {flag}"
        )
    if given and stated.fingerprint is None:
        found = _from_data(shards, replace(hints, delimiter="none", side=None), given)
        return replace(found, delimiters=stated.delimiters)
    return replace(stated, name=stated.name or given.name, source=given) if given else stated


def _delimiter_id(hints: Hints, tokenizer: Callable[[], TokenizerLike]) -> int:
    """The id that the hints name. Only a name needs the tokenizer."""
    if str(hints.delimiter).isdecimal():
        return int(str(hints.delimiter))
    return load_tokenizer(tokenizer(), delimiter=hints.delimiter).delimiter


def _stated(shards: ShardSet) -> Identity | None:
    """What manifests or stamps say. All shards must say the same."""
    first = _stated_by(shards.shards[0])
    for shard in shards.shards[1:] if shards.manifest is None else ():
        other = _stated_by(shard)
        said = [found and (found.fingerprint, found.delimiters) for found in (first, other)]
        is_implied = [found is None or _llmc_name(found.fingerprint) for found in (first, other)]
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
        is_saved = f"{TOKENIZER_DIR}/tokenizer.json" in manifest.files
        source = record if is_saved else _llmc_name(fingerprint)
        return Identity(delimiters, "manifest", name, fingerprint, size, source)
    if stamp := shard.stamp:
        delimiters, name = Delimiters(stamp.delimiter), _llmc_name(stamp.fingerprint)
        return Identity(delimiters, "stamp", name, stamp.fingerprint, stamp.vocab_size, name)
    return None


def _llmc_name(fingerprint: str | None) -> str | None:
    """The name of a vocabulary that llm.c's header can stand for."""
    return next((v.name for v in IMPLIED.values() if v.fingerprint == fingerprint), None)


def _load_given(hints: Hints, stated: Identity | None) -> Tokenizer | None:
    if hints.tokenizer is None:
        return None
    if hints.delimiter == "none":
        if isinstance(hints.tokenizer, Tokenizer):
            return hints.tokenizer
        loaded = load_tokenizer(hints.tokenizer, delimiter=0)
        return load_tokenizer(loaded, delimiter=usual_delimiter(loaded) or 0)
    try:
        return load_tokenizer(hints.tokenizer, delimiter=hints.delimiter)
    except ShardmillError:
        if stated is None or hints.delimiter is not None:
            raise
        return load_tokenizer(hints.tokenizer, delimiter=stated.delimiters.delimiter)


def _from_data(shards: ShardSet, hints: Hints, given: Tokenizer | None) -> Identity:
    sample = TokenSample(shards)
    basis: Basis = "given"
    if given is None and (name := shards.shards[0].tokenizer_name):
        with contextlib.suppress(ShardmillError):
            given, basis = _load_given(replace(hints, tokenizer=name), None), "metadata"
    if given is None:
        return _without_tokenizer(sample, hints)
    if sample.largest >= given.vocab_size:
        raise ShardmillError(
            f"{shards.path} is not in {given.name}'s vocabulary: that has {given.vocab_size:,} "
            f"ids, and it holds {sample.where_largest}. Correct {hints.named('tokenizer')}"
            + sample.advice(hints)
        )
    candidates = possible_delimiters(given) if hints.delimiter is None else [given.delimiter]
    has_own_bos = given.bos_token != given.eos_token
    bos_id = given.special_tokens.get(given.bos_token or "") if has_own_bos else None
    fits_magic = shards.format == "llmc" and given.dtype == shards.dtype
    by_magic = IMPLIED[given.dtype.itemsize].delimiter if _llmc_name(given.fingerprint) else None
    implied = by_magic if fits_magic and not sample.likely else None
    found = _with_delimiters(sample, hints, candidates, bos_id, implied)
    found = replace(found, basis=basis, source=given, name=given.name)
    return replace(found, fingerprint=given.fingerprint, vocab_size=given.vocab_size)


def _without_tokenizer(sample: TokenSample, hints: Hints) -> Identity:
    """Only llm.c's two vocabularies are ever assumed. Of others, the user gets a hint."""
    shards, likely = sample.shards, sample.likely
    by_magic = IMPLIED[shards.dtype.itemsize] if shards.format == "llmc" else None
    known = next((v for v in IMPLIED.values() if likely and likely.spec == v.name), None)
    why_unknown = f"{shards.path} does not name its vocabulary"
    may_be_damaged = False
    if by_magic and known != by_magic:
        fault = f"never holds its delimiter {by_magic.delimiter}"
        if may_be_damaged := sample.largest >= (by_magic.vocab_size or 0):
            fault = f"is damaged or in another vocabulary: it holds {sample.where_largest}"
        elif not likely:
            known = by_magic if sample.could_be(by_magic) else None
        why_unknown += f": it has the header of {by_magic.name} shards, but {fault}"
    elif shards.folder.stat("meta.pkl"):
        why_unknown += ": nanoGPT's meta.pkl is a pickle, which could run code, and is never opened"
    why_unknown += f". Name the vocabulary with {hints.named('tokenizer')}{sample.advice(hints)}"

    found = Identity(Delimiters(), why_unknown=why_unknown, may_be_damaged=may_be_damaged)
    if known:
        is_confirmed = known == by_magic and (likely is not None or hints.delimiter is not None)
        about = (known.name, known.fingerprint, known.vocab_size, known.name, why_unknown)
        found = Identity(Delimiters(), "magic" if is_confirmed else "guess", *about)
    candidates = list(likely.delimiters) if likely else None
    if hints.names_delimiter:
        candidates = [_delimiter_id(hints, lambda: found.tokenizer)]
        if candidates[0] >= (limit := found.vocab_size or np.iinfo(shards.dtype).max + 1):
            raise ShardmillError(
                f"{hints.named('delimiter')} {candidates[0]} is past the {limit:,} ids of {shards.path}"
            )
    implied = known.delimiter if known and known == by_magic else None
    parted = _with_delimiters(sample, hints, candidates, likely.bos_id if likely else None, implied)
    return replace(
        found,
        delimiters=parted.delimiters,
        lacks_delimiter=parted.lacks_delimiter,
        doubt=parted.doubt,
    )


def _with_delimiters(
    sample: TokenSample,
    hints: Hints,
    candidates: list[int] | None,
    bos_id: int | None,
    implied: int | None,
) -> Identity:
    """An identity that has only its delimiters. `implied` is the one that a header stands for."""
    shards, flag = sample.shards, hints.named("delimiter")
    if hints.delimiter == "none":
        return Identity(Delimiters())
    found = sample.delimiters(candidates, bos_id, hints.names_delimiter)
    given = candidates[0] if candidates and hints.names_delimiter else None
    if found is None and implied is not None and given in (None, implied):
        found = Delimiters(implied)  # it is all one long document
    doubt = ""
    if found is None:
        if given is not None:
            doubt = f"{shards.path} does not seem to hold {given}: correct {flag}, or give it none"
        side = hints.side or FORMATS[shards.format].delimiter_side
        return Identity(Delimiters.on_side(side, given), lacks_delimiter=True, doubt=doubt)

    if shards.has_index and found.override_index:
        say_once(
            f"the index of {shards.path} lists packed rows, so its documents are found by their "
            f"delimiter, {found.delimiter}"
        )
    elif shards.has_index and candidates and not shards.has_mask:
        inner = candidates[0] if found.delimiter is None else found.delimiter
        if sample.packing(inner)[0] > 0.5:
            doubt = (
                f"most documents in the index of {shards.path} have {inner} inside them. If they "
                f"are packed rows, part them there with {flag} {inner}. To keep them whole, "
                f"say {flag} none"
            )
    if hints.side not in (None, found.side):
        found = _on_given_side(shards, found, str(hints.side))
    return Identity(found, doubt=doubt)


def _on_given_side(shards: ShardSet, found: Delimiters, side: str) -> Delimiters:
    if shards.has_index and not found.override_index and found.side != "both":
        said = "no delimiter" if found.side == "none" else f"{found.delimiter} {found.side} them"
        raise ShardmillError(
            f"by the index of {shards.path}, its documents have {said}: drop "
            f"{named('src_delimiter_side')}"
        )
    delimiter = found.eos_id if (found.side, side) == ("both", "after") else found.delimiter
    return replace(Delimiters.on_side(side, delimiter), override_index=found.override_index)
