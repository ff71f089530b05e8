"""Handles tokenizer files other than a tokenizer.json.

A vocab with its merges is loaded if it says enough. For the rest, an error says how to convert it.
"""

import importlib.util
import json
import re
from pathlib import Path

from shardmill.console import say_once
from shardmill.errors import ShardmillError
from shardmill.tokenizer.definition import BYTE_ALPHABET, TokenizerDefinition

# The file names that transformers, OpenAI and `tokenizers` use. Each may have a prefix.
_PAIRS = (("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe"))
_MAIN_FILES = ("*vocab.json", "*encoder.json", "*.model", "*.model.v*", "*.tiktoken", "*vocab.txt")
_RANKS = re.compile(rb"([A-Za-z0-9+/]+=* \d+\r?\n){2}")
_NUMBER = re.compile("Ġ?[0-9]{2,}")
_MERGES_WITH_A_NUMBER = 10_000  # with GPT-2's pattern, so many merges always include a number
_SENTENCEPIECE = re.compile(rb"\n.\n.[^\x15]{1,100}\x15", re.DOTALL)  # a piece, and its score


def main_file(folder: Path) -> Path | None:
    """Find the tokenizer's file in a folder that has no tokenizer.json."""
    for pattern in _MAIN_FILES:
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            raise ShardmillError(f"{folder} has several tokenizers. Name one, such as {found[0]}")
        if found:
            return found[0]
    return None


def vocab_and_merges(file: Path) -> tuple[Path, Path] | None:
    """If `file` is a vocab or its merges, and both exist, return the two."""
    for pair in _PAIRS:
        for ending in filter(file.name.endswith, pair):
            vocab, merges = (file.with_name(file.name.removesuffix(ending) + e) for e in pair)
            if vocab.exists() and merges.exists() and not _is_tokenizer_json(vocab.read_bytes()):
                return vocab, merges
    return None


def from_vocab_and_merges(vocab_file: Path, merges_file: Path) -> TokenizerDefinition:
    """Load a byte-level BPE. The files give no split pattern, so check that GPT-2's fits them."""
    import tokenizers

    try:
        vocab, merges = tokenizers.models.BPE.read_file(str(vocab_file), str(merges_file))
        tokenizer = tokenizers.ByteLevelBPETokenizer(vocab, merges)
    except Exception as error:  # the library raises nothing narrower
        raise ShardmillError(f"{vocab_file} and {merges_file} are no BPE: {error}") from None
    reachable = {*BYTE_ALPHABET.values(), *map("".join, merges)}

    def is_one_word(token: str) -> bool:
        text = tokenizer.decoder.decode([token])
        # The pattern cannot judge part of a character, or the start of 're, 've or 'll.
        is_unclear = "\ufffd" in text or text in ("'r", "'v", "'l")
        return is_unclear or len(tokenizer.pre_tokenizer.pre_tokenize_str(text)) == 1

    evidence = None
    if misfit := next((t for t in sorted(reachable) if t not in vocab or not is_one_word(t)), None):
        evidence = f"has the token {misfit!r}" if misfit in vocab else "lacks some bytes"
    elif len(merges) >= _MERGES_WITH_A_NUMBER and not any(map(_NUMBER.fullmatch, reachable)):
        evidence = "has no number of two digits"  # so digits were split off, as in StarCoder's
    if evidence:
        raise ShardmillError(
            f"{vocab_file} {evidence}, so it is no BPE of GPT-2's kind, and a vocab with merges "
            "does not say how else text is split. Put the model's tokenizer_config.json beside it, "
            "or in Python give a `tokenizers.Tokenizer` that is built from the two"
        )
    say_once(f"{vocab_file} does not say how text is split: taking GPT-2's way, which fits it")
    tokenizer.add_special_tokens(sorted(vocab.keys() - reachable, key=vocab.__getitem__))
    return TokenizerDefinition(tokenizer.to_str().encode())


def is_llama3(data: bytes) -> bool:
    """Whether this is Meta's rank file, whose pattern and special tokens llama-models has."""
    package = _RANKS.match(data) and importlib.util.find_spec("llama_models")
    if not package or not package.origin:
        return False
    ranks = Path(package.origin).parent / "llama3/tokenizer.model"
    return ranks.exists() and ranks.read_bytes() == data


def refuse_other_format(data: bytes, location: str) -> None:
    """Refuse a known format that cannot be loaded exactly, and say how to convert it."""
    if data.startswith(b"version https://git-lfs"):
        raise ShardmillError(f"{location} is a Git LFS pointer. Fetch the file with `git lfs pull`")
    if _RANKS.match(data):
        raise ShardmillError(
            f"{location} holds tiktoken ranks, with no split pattern or special tokens. Give the "
            "encoding's name, or convert it with those of its model, and give the folder tok:\n"
            "`import shardmill, tiktoken.load; shardmill.load_tokenizer(tiktoken.Encoding('tok', "
            f"mergeable_ranks=tiktoken.load.load_tiktoken_bpe({location!r}), pat_str=PATTERN, "
            "special_tokens=SPECIAL_TOKENS)).save('tok')`"
        )
    if _SENTENCEPIECE.match(data):
        raise ShardmillError(
            f"{location} is a SentencePiece model. Convert it in Python, with sentencepiece and "
            "protobuf installed, and give the folder tok:\n"
            "`import transformers; transformers.PreTrainedTokenizerFast.from_pretrained("
            f"{location!r}).save_pretrained('tok')`"
        )
    if location.endswith("vocab.txt"):
        raise ShardmillError(
            f"{location} is a WordPiece vocabulary, which does not say whether text is lower-cased."
            " Convert it in Python, and give tok.json:\n"
            f"`import tokenizers; tokenizers.BertWordPieceTokenizer({location!r}, "
            "lowercase=True).save('tok.json')`"
        )
    if location.endswith(".pkl"):
        raise ShardmillError(
            f"{location} is a pickle, as nanoGPT's meta.pkl is, which could run code and is never "
            "opened. Give a tokenizer.json, or in Python a `tiktoken.Encoding`"
        )
    for vocab, merges in _PAIRS:
        if location.endswith((vocab, merges)) and not _is_tokenizer_json(data):
            raise ShardmillError(
                f"{location} is half of a BPE: put {vocab} and {merges} side by side"
            )


def _is_tokenizer_json(data: bytes) -> bool:
    """Whether it has a "model" object. In a vocab.json, "model" is a word with an id."""
    try:
        return isinstance(json.loads(data)["model"], dict)
    except (ValueError, LookupError, TypeError):
        return False
