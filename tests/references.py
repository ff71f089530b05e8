"""Text to try, and what the tokenizers' own libraries make of it."""

import functools
import random
from pathlib import Path

import tokenizers
from hypothesis import strategies

SMOL = "HuggingFaceTB/SmolLM2-135M"
AWKWARD = [
    "<|endoftext|>",
    "<|begin_of_text|><s></s>",
    "😀👨‍👩‍👧",
    "日本語のテキスト",
    "é\u0301",
    "\r\n",
    "   ",
    "\n\n\t",
    "\u088f's",
    " don't",
    "1234567",
    "\ufffd",
    "<unk>",
    "<0xFF>",
]

texts = strategies.lists(
    strategies.sampled_from(AWKWARD) | strategies.text(strategies.characters(codec="utf-8")),
    min_size=1,
    max_size=12,
).map(lambda pieces: "".join(pieces) or "x")


def prose(documents, seed=0, words=60):
    rng, known = random.Random(seed), _words()
    return [
        " ".join([f"No. {number}", *rng.choices(known, k=rng.randint(1, 2 * words))])
        for number in range(documents)
    ]


@functools.cache
def _words():
    common = "the of and to in that is was for it with as on be at by this had not are but from"
    rare = "mill river grain flour stone water wheel miller harvest bread morning village bridge"
    return (common * 3).split() + rare.split() * 2 + ["one of the", "by the way,", *AWKWARD[:5]]


@functools.cache
def reference(spec):
    """A function from text to tokens, and the delimiter."""
    if spec == "llama":
        from llama_models.llama3.tokenizer import Tokenizer

        return Tokenizer.get_instance().model.encode_ordinary, 128000
    if spec == "gpt2":
        return _gpt2().encode_ordinary, 50256
    tokenizer = library_tokenizer(spec)
    delimiter = tokenizer.token_to_id("<|endoftext|>")
    return (
        lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        tokenizer.token_to_id("<s>") if delimiter is None else delimiter,
    )


def library_tokenizer(spec):
    from huggingface_hub import hf_hub_download

    path = spec if Path(spec).is_file() else hf_hub_download(spec, "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.encode_special_tokens = True
    return tokenizer


def expected(spec, documents, side="before"):
    encode, delimiter = reference(spec)
    before, after = ([delimiter], []) if side == "before" else ([], [delimiter])
    return [token for text in documents for token in (*before, *encode(text), *after)]


def _gpt2():
    import tiktoken
    from huggingface_hub import hf_hub_download
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    files = [hf_hub_download("openai-community/gpt2", n) for n in ("merges.txt", "vocab.json")]
    ranks = data_gym_to_mergeable_bpe_ranks(*files)
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
