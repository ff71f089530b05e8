"""Choices share their prompt's forward pass, and get what a pass over each whole text gives."""

import pytest
import torch
import transformers

from shardmill.evals.likelihood import score_examples
from shardmill.evals.tasks import read_tasks
from shardmill.model.decoder import Decoder
from tests.datasets import byte_tokenizer
from tests.loader.helpers import write_jsonl
from tests.models import DECODER, logits_of, small_model

ROWS = [
    {"query": "What is it that we ask here" + "?" * n, "choices": choices, "gold": 0}
    for n, choices in enumerate([["a", "b", "cd"], ["yes", "no", "yes"], ["one two", "one", "x"]])
]


def of_transformers(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **DECODER, initializer_range=0.2, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def own_module():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(257, 8), torch.nn.Linear(8, 257))


MODELS = {  # each with whether it can share
    "gpt2": (lambda: small_model(context=64), True),
    "bigrams": (lambda: small_model("speedrun-plus-tiny", context=64), True),
    "sliding window": (lambda: of_transformers("mistral", sliding_window=8), True),
    "recurrent": (lambda: of_transformers("lfm2", layer_types=["conv", "full_attention"]), False),
    "own module": (own_module, False),
}


@pytest.mark.parametrize("batch_tokens", [1, 2048])
@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_is_read_once_and_the_scores_stay(tmp_path, name, batch_tokens):
    build, shares = MODELS[name]
    model, read = build(), []
    task = read_tasks({}, [str(write_jsonl(tmp_path / "quiz.jsonl", ROWS))], None)["quiz"]
    embedding = next(each for each in model.modules() if isinstance(each, torch.nn.Embedding))
    hook = embedding.register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    results = score_examples(task, model, byte_tokenizer(), 64, batch_tokens)
    hook.remove()

    whole = 0
    for row, result in zip(ROWS, results, strict=True):
        for choice, found in zip(row["choices"], result.log_probabilities, strict=True):
            tokens = list(f"{row['query']} {choice}".encode())
            each = logits_of(model, tokens[:-1]).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
            assert found == pytest.approx(each[-len(choice) - 1 :].sum().item(), rel=1e-4)
            whole += len(tokens)
    assert (sum(read) < 0.55 * whole) == shares
    first, _, same = results[1].log_probabilities
    assert first == same  # to the last bit, so that the first of two equal choices wins


def test_generation_uses_the_same_cache_of_transformers():
    model, read = of_transformers("mistral"), []
    decoder = Decoder(model, [[1, 2, 3, 4]], 64)
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: read.append(ids[0].numel())
    )
    decoder.logits()
    decoder.append([5])
    found = decoder.logits()[0]
    assert read == [4, 1]
    torch.testing.assert_close(found, logits_of(model, [1, 2, 3, 4, 5])[-1], atol=1e-4, rtol=1e-4)
