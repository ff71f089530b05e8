import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from transformers import generation

from shardmill.model.decoder import Decoder, window_start
from shardmill.model.generation import Completion, Sampling
from shardmill.model.gpt import GPT
from tests.datasets import byte_tokenizer
from tests.models import logits_of, small_model


@pytest.mark.parametrize("preset", ["tiny", "llama-135m", "speedrun"])
@pytest.mark.parametrize("lengths", [[1], [5, 5], [1, 9, 16, 40]])
def test_cached_logits_equal_uncached_also_past_the_context(preset, lengths):
    model = small_model(preset, context=16)
    texts = [torch.randint(257, (length,)).tolist() for length in lengths]
    decoder = Decoder(model, texts, max_seq_len=16)
    for step in range(40):
        alone = [logits_of(model, text[window_start(len(text), 16) :])[-1] for text in texts]
        torch.testing.assert_close(decoder.logits(), torch.stack(alone), atol=1e-4, rtol=1e-4)
        tokens = torch.randint(257, (len(texts),)).tolist()
        decoder.append(tokens)
        texts = [[*text, token] for text, token in zip(texts, tokens, strict=True)]
        if step in (2, 20) and len(texts) > 1:
            kept = [row for row in range(len(texts)) if row != step % 3]
            decoder.keep(kept)
            texts = [texts[row] for row in kept]


@pytest.mark.parametrize("preset", ["tiny", "speedrun"])
def test_no_tensor_is_left_on_the_cpu(preset):
    """Fake tensors refuse to mix devices, as real ones do. Meta stands in for the GPU."""
    config = small_model(preset).config
    with FakeTensorMode(allow_non_fake_inputs=True):
        with torch.device("meta"):
            model, draws = GPT(config), torch.zeros(2, dtype=torch.float64)
        decoder = Decoder(model, [[1], [2, 3, 4]], max_seq_len=4)
        for _ in range(3):
            assert Sampling(0.8, 5, 0.9, 0.1).choose(decoder.logits(), draws).is_meta
            decoder.append([5, 6])


def test_most_steps_read_one_token_also_past_the_context():
    model, read = small_model(context=32), []
    model.embedding.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[1]))
    decoder = Decoder(model, [[1, 2, 3]], max_seq_len=32)
    for _ in range(50):
        decoder.logits()
        decoder.append([7])
    assert [length for length in read if length > 1] == [3, 25, 25, 25]


@given(st.integers(1, 300), st.integers(1, 100))
def test_the_window_holds_all_that_fits_or_three_quarters_of_the_reach(length, max_seq_len):
    seen = length - window_start(length, max_seq_len)
    assert seen == length if length <= max_seq_len else 0.75 * max_seq_len < seen <= max_seq_len


@given(
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    top_k=st.sampled_from([1, 5, 40, 1000]),
    top_p=st.sampled_from([0.01, 0.5, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 0.5, 1.0]),
)
def test_the_distribution_is_that_of_transformers(temperature, top_k, top_p, min_p):
    logits = torch.randn(4, 100, generator=torch.Generator().manual_seed(0)) * 2
    steps = [
        generation.TemperatureLogitsWarper(temperature),
        generation.TopKLogitsWarper(top_k),
        generation.TopPLogitsWarper(top_p),
        generation.MinPLogitsWarper(min_p),
    ]
    expected = generation.LogitsProcessorList(steps)(None, logits.clone()).softmax(dim=1)
    sampling, draws = Sampling(temperature, top_k, top_p, min_p), 1000
    for row, probabilities in zip(logits, expected, strict=True):
        chosen = sampling.choose(row.expand(draws, -1), torch.arange(draws) / draws)
        shares = chosen.bincount(minlength=100) / draws
        torch.testing.assert_close(shares, probabilities, atol=1.1 / draws, rtol=0)
        assert probabilities[chosen].min() > 0


def test_a_tiny_temperature_is_greedy():
    logits = torch.tensor([[1.0, 300.0, -300.0]])
    assert Sampling(1e-300).choose(logits, torch.tensor([0.5])).tolist() == [1]


def grow(tokens, max_tokens=1000, stops=()):
    completion = Completion(byte_tokenizer(), [256], max_tokens, [0], stops)
    states = []
    for token in tokens:
        completion.add(token)
        states.append(completion.text)
        if completion.ended:
            break
    return completion, states


@given(st.text(st.sampled_from("aé東🙂\n\ufffd")))
def test_text_grows_by_whole_characters_as_soon_as_they_are_whole(text):
    data = text.encode()
    _, states = grow(data)
    assert states == [data[:end].decode(errors="ignore") for end in range(1, len(data) + 1)]


def test_the_limit_leaves_no_half_character_but_bad_bytes_show():
    completion, _ = grow(b"a\xffb" + "🙂".encode(), max_tokens=5)
    assert (completion.text, completion.ended) == ("a\ufffdb", "length")


@given(st.text("ab", max_size=30), st.text("ab", min_size=1, max_size=4))
def test_no_part_of_a_stop_is_ever_shown(text, stop):
    completion, states = grow([*text.encode(), 256], stops=[stop])
    assert (completion.text, completion.ended) == (text.partition(stop)[0], "stop")
    assert all(completion.text.startswith(state) for state in states)
