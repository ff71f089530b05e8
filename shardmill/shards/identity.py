"""Which vocabulary some shards are in, how sure that is, and what separates their documents."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.documents import Delimiters
from shardmill.shards.formats import FORMATS
from shardmill.shards.formats.base import Shard
from shardmill.shards.formats.llmc import IMPLIED
from shardmill.shards.manifest import TOKENIZER_DIR, ShardRecord
from shardmill.shards.shard_set import ShardSet
from shardmill.tokenizer import Tokenizer, TokenizerLike, load_tokenizer
from shardmill.tokenizer.load import possible_delimiters, read_tokenizer

_SAMPLE_TOKENS = 1 << 18
_MAX_SAMPLE_TOKENS = 1 << 24  # for a delimiter, when the first documents are whole books
_SAMPLE_DOCUMENTS = 64


@dataclass(frozen=True)
class KnownVocab:
    """A popular vocabulary, which shards that name none may be in."""

    label: str
    spec: str
    vocab_size: int
    delimiters: tuple[int, ...]
    bos_id: int | None = None


_KNOWN_VOCABS = (
    KnownVocab("GPT-2", "gpt2", 50_257, (50_256,)),
    KnownVocab("OLMo", "allenai/gpt-neox-olmo-dolma-v1_5", 50_280, (50_279,)),
    KnownVocab("OLMo-2", "allenai/dolma2-tokenizer", 100_278, (100_257,)),
    KnownVocab("Llama-3", "llama3", 128_256, (128_000, 128_001), bos_id=128_000),
    KnownVocab("o200k", "o200k_base", 200_019, (199_999,)),
)


@dataclass(frozen=True)
class Hints:
    """What the user says of the shards."""

    tokenizer: TokenizerLike | None = None
    delimiter: str | int | None = None  # a name, an id, or "none"
    side: str | None = None
    flag: str = "--tokenizer"  # what to call `tokenizer` in a message

    @property
    def names_delimiter(self) -> bool:
        return self.delimiter not in (None, "none")


@dataclass(frozen=True)
class Identity:
    """The vocabulary and delimiters of some shards, as far as they are known."""

    delimiters: Delimiters
    basis: str = "unknown"  # or manifest, stamp, given, metadata, magic, guess
    name: str | None = None
    fingerprint: str | None = None
    vocab_size: int | None = None
    source: Tokenizer | ShardRecord | str | None = None  # where the tokenizer can be had
    why_unknown: str = ""  # why the vocabulary is not certain, or the tokenizer not at hand
    lacks_delimiter: bool = False  # the data shows none, and nobody said that it has none

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self.source, ShardRecord):
            folder = self.source.meta_dir / TOKENIZER_DIR
            return read_tokenizer(folder.read_if_present, folder.location, self.name or "tokenizer")
        if self.source is None:
            raise ShardmillError(self.why_unknown)
        return load_tokenizer(self.source)


def identify(shards: ShardSet, hints: Hints) -> Identity:
    """From a manifest or a stamp, with which the hints must agree, or else from the tokens."""
    stated = _stated(shards)
    given = _load_given(hints, stated)
    if stated is None:
        return _from_data(shards, hints, given)
    if stated.fingerprint is None and given:
        found = _from_data(shards, hints, given)
        return replace(found, delimiters=stated.delimiters, lacks_delimiter=False)
    if given is not None and given.fingerprint != stated.fingerprint:
        raise ShardmillError(
            f"{shards.path} is not in {given.name}'s vocabulary: its {stated.basis} says "
            f"{stated.name or f'one of {stated.vocab_size:,} ids'}. Correct or drop {hints.flag}"
        )
    delimiter, side = stated.delimiters.delimiter, stated.delimiters.side
    wanted = str(given.delimiter if given and hints.names_delimiter else hints.delimiter)
    is_comparable = wanted == "none" or wanted.isdecimal()
    if (is_comparable and wanted != str(delimiter).lower()) or hints.side not in (None, side):
        said = "no delimiter" if side == "none" else f"{delimiter} {side} them"
        raise ShardmillError(
            f"the {stated.basis} of {shards.path} says that its documents have {said}: "
            "drop the settings that say otherwise"
        )
    if given is not None:
        return replace(stated, name=stated.name or given.name, source=given)
    size = f"{stated.vocab_size:,} ids" if stated.fingerprint else "no known name"
    why_unknown = (
        f"{shards.path} is in a vocabulary of {size}, whose tokenizer is not beside it: "
        f"give it with {hints.flag}"
    )
    return replace(stated, why_unknown=why_unknown)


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
        return load_tokenizer(hints.tokenizer, delimiter=0)  # it is not used
    try:
        return load_tokenizer(hints.tokenizer, delimiter=hints.delimiter)
    except ShardmillError:
        if stated is None or hints.delimiter is not None:
            raise
        return load_tokenizer(hints.tokenizer, delimiter=stated.delimiters.delimiter)


def _from_data(shards: ShardSet, hints: Hints, given: Tokenizer | None) -> Identity:
    sample, basis = TokenSample(shards), "given"
    if given is None and (name := shards.shards[0].tokenizer_name):
        with contextlib.suppress(ShardmillError):
            given, basis = _load_given(replace(hints, tokenizer=name), None), "metadata"
    if given is None:
        return _without_tokenizer(sample, hints)
    if sample.largest >= given.vocab_size:
        raise ShardmillError(
            f"{shards.path} is not in {given.name}'s vocabulary: that has {given.vocab_size:,} "
            f"ids, and it holds {sample.where_largest}. Correct {hints.flag}"
            + sample.advice(hints.flag)
        )
    candidates = possible_delimiters(given) if hints.delimiter is None else [given.delimiter]
    has_own_bos = given.bos_token != given.eos_token
    bos_id = given.special_tokens.get(given.bos_token or "") if has_own_bos else None
    delimiters = sample.delimiters(hints, candidates, bos_id)
    fits_magic = shards.format == "llmc" and given.dtype == shards.dtype
    if not delimiters and fits_magic and _llmc_name(given.fingerprint) and not sample.likely:
        delimiters = Delimiters(given.delimiter)  # it is all one long document
    about = (given.name, given.fingerprint, given.vocab_size, given)
    return Identity(delimiters or Delimiters(), basis, *about, lacks_delimiter=not delimiters)


def _without_tokenizer(sample: "TokenSample", hints: Hints) -> Identity:
    """Only llm.c's two vocabularies are ever assumed. Of others, the user gets a hint."""
    shards, likely = sample.shards, sample.likely
    by_magic = IMPLIED[shards.dtype.itemsize] if shards.format == "llmc" else None
    known = next((v for v in IMPLIED.values() if likely and likely.spec == v.name), None)
    why_unknown = f"{shards.path} does not name its vocabulary"
    if by_magic and known != by_magic:
        if sample.largest < (by_magic.vocab_size or 0):
            fault = f"never holds its delimiter {by_magic.delimiter}"
            known = known if likely else by_magic
        else:
            fault = f"is damaged or in another vocabulary: it holds {sample.where_largest}"
        why_unknown = f"{shards.path} has the header of {by_magic.name} shards, but {fault}"
    why_unknown += f". Name the vocabulary with {hints.flag}{sample.advice(hints.flag)}"

    candidates = list(likely.delimiters) if likely else None
    if str(hints.delimiter).isdecimal():
        candidates = [int(str(hints.delimiter))]
    elif hints.names_delimiter:
        if known is None:
            raise ShardmillError(why_unknown)
        candidates = [load_tokenizer(known.name, delimiter=hints.delimiter).delimiter]
    delimiters = sample.delimiters(hints, candidates, likely.bos_id if likely else None)
    if known is None:
        return Identity(
            delimiters or Delimiters(), why_unknown=why_unknown, lacks_delimiter=not delimiters
        )
    is_confirmed = known == by_magic and (likely is not None or hints.delimiter is not None)
    if not delimiters and known == by_magic:
        delimiters = Delimiters(known.delimiter)
    basis = "magic" if is_confirmed else "guess"
    about = (known.name, known.fingerprint, known.vocab_size, known.name, why_unknown)
    return Identity(delimiters or Delimiters(), basis, *about, lacks_delimiter=not delimiters)


class TokenSample:
    """The first and last tokens of shards that do not describe themselves."""

    def __init__(self, shards: ShardSet) -> None:
        self.shards, self._tokens = shards, shards.tokens
        self._head = self._tokens.read(0, min(_SAMPLE_TOKENS, len(self._tokens)))
        self._tail = self._tokens.read(len(self._tokens) - len(self._head), len(self._tokens))
        self.largest = int(max(self._head.max(), self._tail.max()))

    @property
    def where_largest(self) -> str:
        found, position = np.flatnonzero(self._head == self.largest), 0
        if not len(found):
            found = np.flatnonzero(self._tail == self.largest)
            position = len(self._tokens) - len(self._tail)
        return f"id {self.largest:,} ({self.shards.describe(position + int(found[0]))})"

    @cached_property
    def likely(self) -> KnownVocab | None:
        """The smallest well-known vocabulary that fits the ids and whose delimiter occurs."""
        fitting = [vocab for vocab in _KNOWN_VOCABS if self.largest < vocab.vocab_size]
        present = set(self._present([token for vocab in fitting for token in vocab.delimiters]))
        return next((vocab for vocab in fitting if present.intersection(vocab.delimiters)), None)

    def advice(self, flag: str) -> str:
        """The end of a sentence that names `flag`."""
        if (likely := self.likely) is None:
            return ""
        seen = self._present(likely.delimiters)[0]
        setting = f"{flag}{likely.spec!r}" if flag.endswith("=") else f"{flag} {likely.spec}"
        return f": id {seen} suggests {likely.label}, which is {setting}"

    def delimiters(
        self, hints: Hints, candidates: list[int] | None, bos_id: int | None
    ) -> Delimiters | None:
        """Which of the candidates separate documents. `bos_id` is one that is known to be a BOS.

        None if the sample shows none, and the user did not say that there are none.
        """
        if hints.delimiter == "none":
            return Delimiters()
        if self.shards.has_index:
            found = self._by_index(candidates)
        elif present := self._present(candidates or []):
            found = self._by_scan(present, bos_id)
        else:
            return None
        if hints.side in (None, found.side):
            return found
        delimiter = candidates[0] if found.delimiter is None and candidates else found.delimiter
        return Delimiters.on_side(str(hints.side), delimiter)

    def _by_index(self, candidates: list[int] | None) -> Delimiters:
        """The candidates that most of the first documents begin with, and end with."""
        shard = next(shard for shard in self.shards.shards if shard.tokens)
        assert shard.index is not None
        count = min(shard.index.documents, _SAMPLE_DOCUMENTS + 1)
        edges = shard.index.read(0, count)
        if count == shard.index.documents:
            edges = np.append(edges, shard.tokens)
        edges = np.unique(edges.clip(0, shard.tokens))
        # A document of one token cannot show on which side that token stands.
        is_long = np.diff(edges) > 1

        def shared(positions: np.ndarray) -> int | None:
            tokens = self._tokens.gather(positions, np.ones_like(positions)).tolist()
            for token, count in Counter(tokens).most_common(1):
                if candidates is not None and token in candidates and count > len(tokens) / 2:
                    return token
                # With no vocabulary, it takes many documents to tell a delimiter from a full stop.
                if candidates is None and count == len(tokens) >= 16:
                    return token
            return None

        return Delimiters(shared(edges[:-1][is_long]), shared(edges[1:][is_long] - 1))

    def _by_scan(self, present: list[int], bos_id: int | None) -> Delimiters:
        """From how the candidates stand to each other, and to the ends of the stream."""
        head, delimiter, format = self._head, present[0], FORMATS[self.shards.format]
        for closing, opening in itertools.permutations(present, 2):
            followers = head[1:][head[:-1] == closing]
            if np.mean(followers == opening) > 0.5 if len(followers) else head[0] == opening:
                return Delimiters(opening, closing)
        has_bos = bos_id is not None and bos_id in head
        usual_side = "before" if has_bos else format.delimiter_side
        # llm.c's layout has the delimiter first, though a shard may well end on one.
        is_numbered = re.search(r"_(train|val)_\d{6}\.", self.shards.shards[0].name)
        if format.name == "llmc" or (format.name == "npy" and is_numbered):
            return Delimiters.on_side(usual_side, delimiter)
        is_first, is_last = head[0] == delimiter, int(self._tail[-1]) == delimiter
        inner = np.flatnonzero(head[1:-1] == delimiter) + 1
        is_paired = (head[inner - 1] == delimiter) ^ (head[inner + 1] == delimiter)
        if np.all(is_paired) and (len(inner) > 8 or (is_first and is_last)):
            return Delimiters(delimiter, delimiter)
        side = usual_side if is_first == is_last else "before" if is_first else "after"
        return Delimiters.on_side(side, delimiter)

    def _present(self, tokens: Sequence[int]) -> list[int]:
        """Those that occur in the head, which is made longer if it holds none."""
        is_short = len(self._head) == _SAMPLE_TOKENS
        if is_short and tokens and not any(token in self._head for token in tokens):
            self._head = self._tokens.read(0, min(_MAX_SAMPLE_TOKENS, len(self._tokens)))
        return [token for token in tokens if token in self._head]
