"""Runs a sequence classifier of transformers, for `score`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardmill.errors import ShardmillError
from shardmill.model.hf.files import ModelFiles
from shardmill.model.hf.transformers_class import read_any_config, using_transformers, with_weights

_LENGTH_IF_UNLIMITED = 8192  # tokens
_CHARACTERS_PER_TOKEN = 100  # so much of a text surely fills the model, so no more is tokenized


def count_gpus() -> int:
    return torch.cuda.device_count()


class SequenceClassifier:
    """A model and its tokenizer, in fp32, on a GPU if there is one."""

    def __init__(self, folder: Path) -> None:
        files = ModelFiles(folder)
        config = read_any_config(files.read_config())
        with using_transformers() as transformers:
            model_class = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
            self._model = with_weights(model_class, config, files.read_weights())
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False
            )
            if gpus := count_gpus():  # this spreads the workers over them
                self._model.to(f"cuda:{os.getpid() % gpus}")
        # Without its files, transformers makes a tokenizer to which every word is unknown.
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise ShardmillError("it has no tokenizer. Save its tokenizer in the same folder")
        self._length = min(self._tokenizer.model_max_length, _positions(self._model))

    @torch.inference_mode()
    def logits(self, text: str) -> np.ndarray | None:
        """Return the logits for a text, cut to the model's length, or None if it has no tokens.

        Texts are never batched, since padding and a batch's shape change a logit's last digits.
        """
        most = self._length * _CHARACTERS_PER_TOKEN
        text = text[-most:] if self._tokenizer.truncation_side == "left" else text[:most]
        with using_transformers():
            inputs = self._tokenizer(
                text, truncation=True, max_length=self._length, return_tensors="pt"
            )
            if not inputs["input_ids"].numel():
                return None
            logits = self._model(**inputs.to(self._model.device)).logits
        return logits[0].cpu().double().numpy()


def _positions(model: Any) -> int:
    """Return how many tokens a model has positions for. RoBERTa's begin after its padding's id."""
    count = getattr(model.config, "max_position_embeddings", -1)
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    if count <= 0:
        return _LENGTH_IF_UNLIMITED
    return count if padding is None else count - padding - 1
