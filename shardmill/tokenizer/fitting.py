"""Fits a byte-level BPE, or a SuperBPE (Liu et al., 2025), whose later tokens span spaces."""

import itertools
import json
import re
import sys
from collections import deque
from collections.abc import Iterable

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tqdm import tqdm

from shardmill.tokenizer.definition import BYTE_ALPHABET
from shardmill.tokenizer.load import load_tokenizer

# Llama-3's, which suits code and numbers better than GPT-2's, and which the fast engine knows.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# SuperBPE's. It parts digits, runs of punctuation and indentation, but not words.
SUPERWORDS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"
_CLASSES = {r"\p{L}": "a", r"\p{N}": "0", r"[^\sa0/]": ".", r"[^\S \r\n]": "\t"}
_STAND_INS = normalizers.Sequence([normalizers.Replace(Regex(c), s) for c, s in _CLASSES.items()])
_PLAIN_SUPERWORDS = re.compile(
    f"({SUPERWORDS})".replace(r"\p{L}", "a").replace(r"\p{N}", "0").encode()
)

_DELIMITER = "<|endoftext|>"
_SPACE = BYTE_ALPHABET[ord(" ")]
_MOST_WORDS = 4
_BATCH_BYTES = 2_000_000


def fit_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """The last of its ids is the delimiter."""
    tokenizer = _fit_words(texts, vocab_size - 1)
    tokenizer.add_special_tokens([_DELIMITER])
    return tokenizer


def fit_superbpe(texts: Iterable[str], vocab_size: int, superword_from: int) -> Tokenizer:
    """An ordinary BPE's first `superword_from` ids, and then merges across words."""
    from shardmill.tokenizer import pairs  # numba is slow to import

    kept = deque(text.encode() for text in texts)  # a source may be a download: read it once
    model = json.loads(_fit_words(map(bytes.decode, kept), superword_from).to_str())["model"]
    names = sorted(model["vocab"], key=model["vocab"].get)
    merges = [tuple(merge) for merge in model["merges"]]

    def allowed(left: int, right: int) -> bool:
        """The authors' rules. Prompts often end in a colon, so none joins a space after it."""
        name = names[left] + names[right]
        words = [word for word in name.split(_SPACE) if word]
        return len(words) <= _MOST_WORDS and f":{_SPACE}" not in name

    slots = _slots(kept, _superword_tokenizer(names, merges), pairs.NO_TOKEN)
    wanted = vocab_size - 1 - len(names)
    found = itertools.islice(pairs.merges(slots, len(names), allowed), wanted)
    for left, right in tqdm(found, "superwords", wanted, leave=False, disable=None):
        merges.append((names[left], names[right]))
        names.append(names[left] + names[right])
    return _superword_tokenizer(names, merges)


def byte_level(model: models.BPE, pattern: str) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _fit_words(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    tokenizer = byte_level(models.BPE(), WORDS)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stderr.isatty(),
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _superword_tokenizer(names: list[str], merges: list[tuple[str, str]]) -> Tokenizer:
    vocab = {name: token for token, name in enumerate(names)}
    tokenizer = byte_level(models.BPE(vocab, merges), SUPERWORDS)
    tokenizer.add_special_tokens([_DELIMITER])
    return tokenizer


def _slots(texts: deque[bytes], first_stage: Tokenizer, separator: int) -> np.ndarray:
    """The tokens, with `separator` around each piece of SUPERWORDS. It empties `texts`."""
    tokenizer = load_tokenizer(first_stage)
    characters = np.array([sum(b & 0xC0 != 0x80 for b in t) for t in tokenizer.table.entries])
    slots = bytearray(np.int32(separator).tobytes())  # which grows without a second copy
    total = sum(map(len, texts))
    with tqdm(None, "tokenizing", total, False, unit="B", unit_scale=True, disable=None) as bar:
        while texts:
            batch, size = [], 0
            while texts and size < _BATCH_BYTES:
                size += len(texts[0])
                batch.append(texts.popleft().decode())
            tokens = tokenizer.encode_batch(batch).tokens.astype(np.int32)
            cuts = characters[tokens].cumsum().searchsorted(_piece_ends(batch), "right")
            slots += np.insert(tokens, cuts, separator).data
            bar.update(size)
    return np.frombuffer(slots, np.int32)


def _piece_ends(texts: list[str]) -> np.ndarray:
    """In characters, where SUPERWORDS parts the texts, as if they stood end to end.

    `tokenizers` is slow to give pieces, and other engines know other letters. So it turns each
    character that occurs into an ASCII one of its class, and `re` splits those.
    """
    codes = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
    seen = np.flatnonzero(np.bincount(codes))
    table = np.zeros(codes.max(initial=0) + 1, np.uint8)
    table[seen] = list(_STAND_INS.normalize_str("".join(map(chr, seen))).encode())
    plain, edges = table[codes].tobytes(), itertools.accumulate(map(len, texts), initial=0)
    pieces = (_PLAIN_SUPERWORDS.split(plain[a:b]) for a, b in itertools.pairwise(edges))
    return np.fromiter(map(len, filter(None, itertools.chain(*pieces))), np.int64).cumsum()
