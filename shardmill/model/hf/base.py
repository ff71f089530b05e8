"""The base of a run: the pretrained model that it started from, whose settings its export keeps."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from shardmill.model.hf.export_state import ExportState, upgrade
from shardmill.tokenizer import Tokenizer

PLAIN_TOKENIZER = "PreTrainedTokenizerFast"  # this class reads tokenizer.json as it is

# The keys of a generation config that older models keep in config.json.
GENERATION_KEYS = (
    "bos_token_id", "eos_token_id", "pad_token_id", "max_length", "do_sample", "temperature",
    "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size", "min_length", "num_beams",
    "num_beam_groups", "diversity_penalty", "early_stopping", "length_penalty", "typical_p",
    "num_return_sequences", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens",
    "forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty",
    "remove_invalid_values",
)  # fmt: skip
# These say how a multimodal model's images are prepared.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# These keys of tokenizer_config.json still apply after a move to another vocabulary.
_PORTABLE_TOKENIZER_KEYS = (
    "padding_side", "truncation_side", "model_max_length", "model_input_names", "chat_template",
    "additional_special_tokens", "extra_special_tokens",
)  # fmt: skip


@dataclass(frozen=True)
class Base:
    """Everything of a pretrained model but its weights and vocabulary. Checkpoints store it.

    The first three fields hold its config.json, generation_config.json and tokenizer_config.json.
    """

    config: dict[str, Any]
    generation: dict[str, Any]
    tokenizer_config: dict[str, Any] = field(default_factory=dict)
    post_processor: dict[str, Any] | None = None  # the part of tokenizer.json that adds a BOS
    # The tokens that its tokenizer's settings name, with their ids in the run's vocabulary, if any.
    special_tokens: dict[str, int | None] = field(default_factory=dict)
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of each tensor in its files
    max_seq_len: int | None = None  # the longest input that it reads
    processor_files: dict[str, Any] = field(default_factory=dict)  # the contents of each, by name

    @property
    def export_state(self) -> ExportState:
        """What shardmill recorded in its config.json, if it is an export."""
        return upgrade(self.config)

    @property
    def stop_ids(self) -> list[int]:
        """The ids at which it stops generating."""
        ids = self.generation.get("eos_token_id")
        if ids is None:
            return []
        return ids if isinstance(ids, list) else [ids]

    def renamed_tokens(self, tokenizer: Tokenizer) -> dict[str, str | None]:
        """Map the special tokens that have another name in `tokenizer` to that name.

        A token that it lacks maps to None. Even tokenizers with the same vocabulary can differ in
        these names, since publishers rename reserved tokens.
        """
        names = {
            name: None if token is None else tokenizer.decode([token])
            for name, token in self.special_tokens.items()
        }
        return {old: new for old, new in names.items() if old != new}

    def chat_template(self, tokenizer: Tokenizer) -> str | list[dict[str, str]] | None:
        """Return its chat templates, or None if they use a token that `tokenizer` lacks."""
        template = self.tokenizer_config.get("chat_template")
        if any(name in str(template) for name in self.renamed_tokens(tokenizer)):
            return None
        return template

    def with_chat(self, template: str, stop_ids: list[int]) -> "Base":
        """Return a copy with the chat template and the stop ids that a run was trained with."""
        stops = list(dict.fromkeys([*self.stop_ids, *stop_ids]))
        generation = {k: v for k, v in self.generation.items() if k != "_from_model_config"}
        return replace(
            self,
            generation=generation | {"eos_token_id": stops},
            tokenizer_config=self.tokenizer_config | {"chat_template": template},
        )

    def moved(self, old: Tokenizer, new: Tokenizer) -> "Base":
        """Return a copy with all ids in the `new` vocabulary, without the tokens that it lacks."""
        ids = _same_tokens(old, new)
        generation = {key: _move_ids(key, value, ids) for key, value in self.generation.items()}
        generation = {key: value for key, value in generation.items() if value not in (None, [])}
        generation.setdefault("bos_token_id", new.delimiter)
        generation.setdefault("eos_token_id", new.delimiter)
        # A pad id in config.json would freeze that token's embedding.
        tokens = {key: generation[key] for key in ("bos_token_id", "eos_token_id")}
        tokens["pad_token_id"] = None
        config = self.config | tokens
        if "text_config" in config:
            config["text_config"] = config["text_config"] | tokens
        kept = {
            key: value
            for key, value in self.tokenizer_config.items()
            if key in _PORTABLE_TOKENIZER_KEYS or key.endswith("_token")
        }
        # The base's tokenizer class, with its default BOS and EOS, fits only the old vocabulary.
        plain = dict.fromkeys(("bos_token", "eos_token"), new.decode([new.delimiter]))
        plain["tokenizer_class"] = PLAIN_TOKENIZER
        return replace(
            self,
            config=config,
            generation=generation,
            tokenizer_config=plain | kept,
            post_processor=bos_template(self.post_processor),
            special_tokens={name: ids.get(token) for name, token in self.special_tokens.items()},
        )


def bos_template(post_processor: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the part of a tokenizer.json's post-processor that adds a BOS or an EOS."""
    parts = post_processor.get("processors", [post_processor]) if post_processor else []
    return next((part for part in parts if part["type"] == "TemplateProcessing"), None)


def _same_tokens(old: Tokenizer, new: Tokenizer) -> dict[Any, int]:
    """Return the new id of each old token that the new vocabulary has too."""
    by_text = {new.token_bytes(token): token for token in range(new.vocab_size)}
    by_text |= {name.encode(): token for name, token in new.special_tokens.items()}
    texts = ((token, old.token_bytes(token)) for token in range(old.vocab_size))
    same = {token: by_text[text] for token, text in texts if text in by_text}
    return {old.delimiter: new.delimiter} | same


def _move_ids(key: str, value: Any, ids: dict[Any, int]) -> Any:
    """Translate the ids in one generation setting, and drop those that have no new id."""

    def moved(tokens: Iterable[int]) -> list[int]:
        return [ids[token] for token in tokens if token in ids]

    if value is None:
        return None
    if key.endswith(("_token_id", "suppress_tokens")):
        return moved(value) if isinstance(value, list) else ids.get(value)
    if key == "bad_words_ids":
        return [moved(word) for word in value if ids.keys() >= set(word)]
    if key == "sequence_bias":
        return [[moved(word), bias] for word, bias in value if ids.keys() >= set(word)]
    return value
