"""Fits a byte-level BPE, or a SuperBPE (Liu et al., 2025), whose later tokens span spaces."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from shardmill.console import Progress
from shardmill.tokenizer.definition import BYTE_ALPHABET, SUPERWORDS
from shardmill.tokenizer.fitting import pairs
from shardmill.tokenizer.loading.load import load_tokenizer

# o200k's split pattern, which keeps marks such as vowel signs with their letters. Do not respell
# it: the fast engine has special code for this exact pattern, and is three times slower without.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_DELIMITER = "<|endoftext|>"
_BYTE_NAMES = sorted(BYTE_ALPHABET.values())  # by id, in the order that `tokenizers` gives them
_BYTE_IDS = np.array([_BYTE_NAMES.index(BYTE_ALPHABET[byte]) for byte in range(256)], np.int32)
_SPACE = BYTE_ALPHABET[ord(" ")]
_MOST_WORDS = 4  # in one superword token
_LONGEST_TOKEN = 1024  # bytes. On a long run of one character, each merge would double it
_BATCH_CHARACTERS = 2_000_000


def fit_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Fit a BPE of `vocab_size` ids, the last of which is the delimiter."""
    return _fit_words(_batches(texts), vocab_size - 1).tokenizer(WORDS)


def fit_superbpe(texts: Iterable[str], vocab_size: int, superword_from: int) -> Tokenizer:
    """Fit an ordinary BPE of `superword_from` ids, and then add merges across words."""
    kept = deque[list[bytes]]()  # for the second stage, since a source may be a download

    def keep(batch: list[str]) -> list[str]:
        kept.append([text.encode() for text in batch])
        return batch

    fitted = _fit_words(map(keep, _batches(texts)), superword_from)
    slots = _first_stage_tokens(kept, fitted.tokenizer(SUPERWORDS))
    fitted.grow(vocab_size - 1, slots, np.broadcast_to(1, len(slots)), _is_allowed_superword)
    return fitted.tokenizer(SUPERWORDS)


def byte_level(model: models.BPE, pattern: str) -> Tokenizer:
    """Wrap a BPE model in a byte-level tokenizer that splits text by `pattern`."""
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


class _Vocabulary:
    """The tokens and merges found so far. It starts with the 256 bytes."""

    def __init__(self) -> None:
        self._names, self._merges = list(_BYTE_NAMES), list[tuple[str, str]]()

    def grow(
        self, size: int, slots: np.ndarray, weights: np.ndarray, allowed: Callable[[str], bool]
    ) -> None:
        """Add merges until there are `size` tokens. `pairs.merges` explains the arrays."""
        names, wanted = self._names, size - len(self._names)

        def may_merge(left: int, right: int) -> bool:
            name = names[left] + names[right]
            return len(name) <= _LONGEST_TOKEN and name != _DELIMITER and allowed(name)

        found = pairs.merges(slots, weights, len(names), may_merge)
        with Progress("merging", wanted, "ids") as progress:
            for left, right in itertools.islice(found, wanted):
                self._merges.append((names[left], names[right]))
                names.append(names[left] + names[right])
                progress.advance(1)

    def tokenizer(self, pattern: str) -> Tokenizer:
        vocab = {name: token for token, name in enumerate(self._names)}
        tokenizer = byte_level(models.BPE(vocab, self._merges), pattern)
        tokenizer.add_special_tokens([_DELIMITER])
        return tokenizer


def _is_allowed_superword(name: str) -> bool:
    """Allow at most four words, and no space after a colon, since prompts often end in one.

    These are the rules of SuperBPE's authors.
    """
    words = [word for word in name.split(_SPACE) if word]
    return len(words) <= _MOST_WORDS and f":{_SPACE}" not in name


def _fit_words(batches: Iterable[list[str]], size: int) -> _Vocabulary:
    """Fit a BPE within words. Each distinct word is stored once, with its count as its weight."""
    words, counts = (column.combine_chunks() for column in _count_words(batches).columns)
    edges = np.append(0, pc.binary_length(words).to_numpy().cumsum())
    ids = _BYTE_IDS[np.frombuffer(words.buffers()[2], np.uint8, edges[-1])]
    weights = np.repeat(np.append(0, counts), np.diff(edges, prepend=0) + 1)
    fitted = _Vocabulary()
    fitted.grow(size, np.insert(ids, edges, pairs.NO_TOKEN), weights, lambda _: True)
    return fitted


def _count_words(batches: Iterable[list[str]]) -> pa.Table:
    """Return a table of the distinct words (`values`) and how often each occurs (`counts`)."""

    def summed(tables: list[pa.Table]) -> pa.Table:
        groups = pa.concat_tables(tables).group_by("values", use_threads=False)
        sums = groups.aggregate([("counts", "sum")])
        return pa.table({"values": sums["values"], "counts": sums["counts_sum"]})

    split = _splitter(WORDS)
    # The first table is the running total. It starts with an empty word, which sets its types.
    tables = [pa.table({"values": pa.array([b""], pa.large_binary()), "counts": [0]})]
    with Progress("counting words", None, "B") as progress:
        for batch in batches:
            data, ends = split(batch)
            buffers = [None, pa.py_buffer(np.append(0, ends)), pa.py_buffer(data)]
            words = pa.Array.from_buffers(pa.large_binary(), len(ends), buffers)
            tables.append(pa.Table.from_struct_array(words.value_counts()))
            if sum(map(len, tables)) > 4 * len(tables[0]):
                tables = [summed(tables)]
            progress.advance(len(data))
    return summed(tables)


def _first_stage_tokens(batches: deque[list[bytes]], first_stage: Tokenizer) -> np.ndarray:
    """Encode the text, with NO_TOKEN at each cut of SUPERWORDS. This empties `batches`."""
    tokenizer, split = load_tokenizer(first_stage), _splitter(SUPERWORDS)
    slots = bytearray(np.int32(pairs.NO_TOKEN).tobytes())  # a bytearray grows without a copy
    with Progress("tokenizing", sum(map(len, itertools.chain(*batches))), "B") as progress:
        while batches:
            batch = [text.decode() for text in batches.popleft()]
            data, ends = split(batch)
            tokens = tokenizer.encode_batch(batch).tokens.astype(np.int32)
            cuts = tokenizer.byte_lengths[tokens].cumsum().searchsorted(ends, "right")
            slots += np.insert(tokens, cuts, pairs.NO_TOKEN).data
            progress.advance(len(data))
    return np.frombuffer(slots, np.int32)


def _splitter(pattern: str) -> Callable[[list[str]], tuple[np.ndarray, np.ndarray]]:
    """Return a function that gives the bytes of some texts, and where `pattern` cuts them.

    The engines do not give the pieces, or only slowly, and other regex libraries disagree with them
    on what a letter is. So we encode with a vocabulary of single bytes, in which a byte has another
    id unless it begins a piece.
    """
    vocab = {name: byte for byte, name in BYTE_ALPHABET.items()}
    vocab |= {f"##{name}": byte + 256 for name, byte in vocab.items()}
    marking = byte_level(models.BPE(vocab, [], continuing_subword_prefix="##"), pattern)
    tokenizer = load_tokenizer(marking, delimiter=0)

    def split(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        tokens = tokenizer.encode_batch(texts).tokens
        return tokens.astype(np.uint8), np.append(np.flatnonzero(tokens < 256)[1:], len(tokens))

    return split


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
