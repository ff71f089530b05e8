"""The two vocabularies that llm.c's headers stand for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KnownVocabulary:
    name: str
    fingerprint: str
    vocab_size: int
    delimiter: int
    token_size: int


GPT2 = KnownVocabulary("gpt2", "135afd6ed22c52a738e8b5a8d8e96b6b", 50257, 50256, 2)
LLAMA3 = KnownVocabulary("llama3", "d890fdf7149a40bf05f29e7ecf59929b", 128256, 128000, 4)
KNOWN = (GPT2, LLAMA3)
