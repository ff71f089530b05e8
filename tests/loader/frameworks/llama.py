"""A small Llama, and its loss on each document by itself."""

import torch
import torch.nn.functional as F
import transformers

import shardmill
from tests.loader.frameworks.helpers import VOCAB_SIZE
from tests.loader.helpers import runs


def llama(**more):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,  # so that what a token attends to shows in its loss
        **more,
    )
    return transformers.LlamaForCausalLM(config)


def trainer(model, train=None, val=None, callbacks=None, **arguments):
    usual = {"max_steps": 1, "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    args = transformers.TrainingArguments("out", **usual | arguments)
    return shardmill.TransformersTrainer(
        model, args, train_dataset=train, eval_dataset=val, callbacks=callbacks
    )


def loss_alone(model, batches):
    """The mean over all targets, with one forward pass for each document."""
    total = targets = 0
    for _, _, x, y in runs(batches):
        logits = model(torch.tensor([x])).logits[0]
        total += F.cross_entropy(logits, torch.tensor(y), reduction="sum")
        targets += sum(target != -100 for target in y)
    return total / targets


def check_a_step(path, packing, batch_size=5, **config):
    """Three accumulated batches give the loss and the gradient of their documents alone."""
    settings = {"seq_len": 48, "packing": packing}
    reference, model = llama(**config), llama(**config)
    with shardmill.Loader(path, batch_size=3 * batch_size, world_size=1, **settings) as whole:
        expected = loss_alone(reference, [next(whole)])
    val = settings | {"split": "val", "epochs": 1, "batch_size": 6}
    expected_val = loss_alone(reference, list(shardmill.Loader(path, world_size=1, **val)))
    expected.backward()

    run = trainer(
        model,
        shardmill.Loader(path, batch_size=batch_size, **settings),
        shardmill.Loader(path, **val),
        gradient_accumulation_steps=3,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        logging_steps=1,  # or else each rank reports its own part of the loss
    )
    for _ in range(2):  # each evaluation is a whole pass, and leaves training as it would be
        torch.testing.assert_close(torch.tensor(run.evaluate()["eval_loss"]), expected_val)
    torch.testing.assert_close(torch.tensor(run.train().training_loss), expected)
    for before, after in zip(reference.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad)
