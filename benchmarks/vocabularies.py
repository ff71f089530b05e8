"""Fits tokenizers in the styles of SentencePiece and SuperBPE, for benchmarks and tests."""

import json
from collections.abc import Sequence

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from shardmill.tokenizer.fitting.bpe import fit_superbpe


def superbpe(texts: Sequence[str], vocab_size: int) -> Tokenizer:
    return fit_superbpe(texts, vocab_size, superword_from=vocab_size * 3 // 4)


def sentencepiece(texts: Sequence[str], vocab_size: int) -> Tokenizer:
    """Fit a BPE laid out as Llama-2's: a leading space, byte fallback and no pre-tokenizer."""
    specials, byte_names = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n|▁*[^▁\n]+"), "isolated")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=specials + byte_names,
        limit_alphabet=80,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    spec = json.loads(tokenizer.to_str())
    spec["added_tokens"], spec["pre_tokenizer"] = spec["added_tokens"][: len(specials)], None
    return Tokenizer.from_str(json.dumps(spec))
