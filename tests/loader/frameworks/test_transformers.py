import itertools
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import skip_first_batches

from shardmill import Loader, ShardmillError, TransformersTrainer
from tests.datasets import make_dataset
from tests.loader.frameworks.helpers import VOCAB_SIZE, trained_on, unbroken
from tests.loader.frameworks.llama import check_a_step, llama, trainer

pytestmark = pytest.mark.slow

SIZE = {"seq_len": 32, "batch_size": 8}


def varlen_attention(module, q, k, v, mask, cu_seq_lens_q=None, max_length_q=None, **_):
    """Like flash-attn, it gets no mask, and leaves garbage where there is no sequence."""
    rows, heads, length, width = q.shape
    q, k, v = (t.transpose(0, 1).flatten(1, 2) for t in (q, k, v))
    edges = [0, length] if cu_seq_lens_q is None else cu_seq_lens_q.tolist()
    out = torch.full_like(q, torch.nan)
    for start, stop in itertools.pairwise(edges):
        part = slice(start, min(stop, start + (max_length_q or length)))
        out[:, part] = F.scaled_dot_product_attention(
            q[:, part], k[:, part], v[:, part], is_causal=True
        )
    return out.transpose(0, 1).reshape(rows, length, heads, width), None


@pytest.mark.parametrize(
    ("packing", "attention"), [("concat", "sdpa"), ("best-fit", "eager"), ("best-fit", "varlen")]
)
def test_packed_rows_give_the_loss_of_their_documents_alone(data, packing, attention, capsys):
    transformers.AttentionInterface.register("varlen", varlen_attention)
    check_a_step(data, packing, attn_implementation=attention)
    assert "apart" not in capsys.readouterr().err


def test_ids_beyond_the_models_vocabulary_are_named(data):
    model = llama()
    model.resize_token_embeddings(5)
    with pytest.raises(ShardmillError, match="beyond the model's vocabulary of 5"):
        trainer(model, Loader(data, **SIZE)).train()


def test_a_chat_mask_counts_and_a_step_with_no_target_does_no_harm(tmp_path):
    texts = [[n] * (n % 20 + 5) for n in range(100)]
    masks = [[at > 3 for at in range(len(text))] for text in texts]
    check_a_step(make_dataset(tmp_path / "a", texts, texts[:40], masks=masks), "best-fit")
    hidden = make_dataset(tmp_path / "b", texts, masks=[[0] * len(text) for text in texts])
    trainer(model := llama(), Loader(hidden, **SIZE)).train()
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_resume_from_the_middle_gives_the_weights_of_the_unbroken_run(data):
    models = llama(attention_dropout=0.2), llama(attention_dropout=0.2)
    steps = {"max_steps": 5, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    trainer(models[0], Loader(data, **SIZE), save_strategy="steps", save_steps=2, **steps).train()
    with trained_on() as seen:
        trainer(models[1], Loader(data, **SIZE), **steps).train("out/checkpoint-2")
    assert seen == unbroken(data, 10, **SIZE)[4:]
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("has_hook", [True, False])
def test_a_checkpoint_without_the_state_or_for_other_settings_is_refused(
    data, monkeypatch, has_hook
):
    """Early releases of version 5 have no hook, and call accelerate's `skip_first_batches`."""
    if not has_hook:
        skip = staticmethod(skip_first_batches)
        monkeypatch.delattr(transformers.Trainer, "get_resumed_dataloader", raising=False)
        monkeypatch.setattr(TransformersTrainer, "get_resumed_dataloader", skip)

    def resumed(**more):
        run = trainer(llama(), Loader(data, **SIZE), max_steps=2, **more)
        with trained_on() as seen:
            run.train("out/checkpoint-1")
        assert run.args.ignore_data_skip == bool(more)
        return seen

    trainer(llama(), Loader(data, **SIZE), save_strategy="steps").train()
    first, second = unbroken(data, 2, **SIZE)
    assert (resumed(), resumed(ignore_data_skip=True)) == ([second], [first])
    with pytest.raises(ShardmillError, match="seed=0"):
        trainer(llama(), Loader(data, seed=1, **SIZE), max_steps=2).train(True)
    saved = Path("out/checkpoint-1/trainer_state.json")
    state = json.loads(saved.read_text())
    del state["stateful_callbacks"]["shardmill.Loader"]
    saved.write_text(json.dumps(state))
    with pytest.raises(ShardmillError, match="ignore_data_skip=True"):
        resumed()
    assert resumed(ignore_data_skip=True) == [first]


def test_training_ends_with_the_loader_and_a_new_run_starts_over(data):
    settings = {"split": "val", "epochs": 1} | SIZE
    loader = Loader(data, **settings)
    run = trainer(
        llama(), loader, loader, max_steps=50, gradient_accumulation_steps=2, eval_on_start=True
    )
    with trained_on() as seen:
        run.train()
        run.train()
    assert seen == unbroken(data, 99, **settings) * 2


@pytest.mark.parametrize("more", [{}, {"accelerator_config": {"dispatch_batches": False}}])
def test_the_plain_trainer_names_the_adapter(data, more):
    args = transformers.TrainingArguments("out", max_steps=1, use_cpu=True, **more)
    with pytest.raises(ShardmillError, match=r"shardmill\.TransformersTrainer"):
        transformers.Trainer(llama(), args, train_dataset=Loader(data, **SIZE)).train()


def test_other_datasets_go_to_the_plain_trainer():
    examples = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    with trained_on() as seen:
        trainer(llama(), examples).train()
    assert seen == [[[1, 2, 3]] * 8]


def test_settings_that_would_be_dropped_are_refused(data):
    with pytest.raises(ShardmillError, match="make batch_size 3"):
        trainer(llama(), Loader(data, **SIZE), per_device_train_batch_size=3).train()
    with pytest.raises(ShardmillError, match="label_smoothing_factor"):
        trainer(llama(), Loader(data, **SIZE), label_smoothing_factor=0.1).train()
    args = trainer(llama()).args
    with pytest.raises(ShardmillError, match="compute_loss_func"):
        TransformersTrainer(llama(), args, None, Loader(data), compute_loss_func=print).train()
    with pytest.raises(ShardmillError, match="epochs=1"):
        trainer(llama(), val={"web": Loader(data, **SIZE)})
    with pytest.raises(ShardmillError, match="multiple of 3"):
        trainer(llama(), val=Loader(data, epochs=1, rank=0, world_size=3, **SIZE))


@pytest.mark.parametrize("dropped", ["shift_labels", "num_items_in_batch"])
def test_a_loss_that_drops_a_keyword_is_refused(data, dropped):
    model = llama()
    loss = model.loss_function
    model.loss_function = lambda **keywords: loss(**keywords | {dropped: None})
    with pytest.raises(ShardmillError, match="ignores shift_labels"):
        trainer(model, Loader(data, **SIZE)).train()


@pytest.mark.parametrize(("kind", "leaks"), [("gpt2", False), ("mixtral", False), ("bloom", True)])
def test_a_note_tells_of_a_model_that_lets_documents_see_each_other(data, kind, leaks, capsys):
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "mixtral":
        size |= {"num_key_value_heads": 2, "intermediate_size": 16, "output_router_logits": True}
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCAB_SIZE, **size)
    trainer(transformers.AutoModelForCausalLM.from_config(config), Loader(data, **SIZE)).train()
    assert ("does not keep packed documents apart" in capsys.readouterr().err) == leaks


def test_conversations_do_not_see_each_other_by_default(tmp_path):
    texts = [[n] * (n % 20 + 5) for n in range(100)]
    masks = [[at > 3 for at in range(len(text))] for text in texts]
    chat = make_dataset(tmp_path / "a", texts, texts[:40], masks=masks)
    check_a_step(chat, None)
    config = transformers.BloomConfig(vocab_size=VOCAB_SIZE, hidden_size=16, n_layer=1, n_head=2)
    model = transformers.BloomForCausalLM(config)
    with pytest.raises(ShardmillError, match="one-per-row"):
        trainer(model, Loader(chat, **SIZE)).train()
    apart = Loader(chat, packing="one-per-row", **SIZE)
    assert trainer(model, apart).train().global_step == 1
    assert all(len(set(row.tolist()) - {-1}) == 1 for row in next(apart).document)


def test_tensor_parallel_ranks_are_not_given_rows_of_their_own(data, monkeypatch):
    monkeypatch.setattr(TransformersTrainer, "get_tp_size", lambda self: 2)
    with pytest.raises(ShardmillError, match="data-parallel group"):
        trainer(llama(), Loader(data, **SIZE)).train()
