"""Train your own module with your own optimizer and callback, and resume it exactly."""

import torch
from torch import nn

import shardmill


class RecurrentLM(nn.Module):
    def __init__(self, vocab_size: int, width: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocab_size)
        self.register_buffer("mean", torch.zeros(width))  # saved and resumed like any weight

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden, _ = self.gru(self.embedding(ids))  # (B, T) -> (B, T, C)
        logits = self.head(hidden - self.mean)  # (B, T, V)
        if self.training:
            self.mean.lerp_(hidden.detach().float().mean(dim=(0, 1)), 0.1)
        return logits


def make_optimizer(model: RecurrentLM) -> torch.optim.Optimizer:
    """Give the embedding its own learning rate. The schedule scales both rates alike."""
    rest = [*model.gru.parameters(), *model.head.parameters()]
    return torch.optim.RMSprop(
        [{"params": model.embedding.parameters(), "lr": 0.03}, {"params": rest}], lr=0.01
    )


def losses(out: str, stop_at: int | None = None) -> list[float]:
    def report(trainer, metrics) -> None:
        print(f"{out}: step {metrics['step']}, loss {metrics['loss']:.4f}")
        if metrics["step"] == stop_at:
            trainer.stop()  # save a checkpoint and return, so that the same call resumes

    torch.manual_seed(0)
    model = RecurrentLM(data.vocab_size)
    run = shardmill.train(
        data, out=out, model=model, optimizer=make_optimizer, callbacks=[report],
        steps=10, seq_len=32, batch_size=4, val_tokens=256,
    )  # fmt: skip
    return [entry["loss"] for entry in run.metrics]


data = shardmill.prepare((f"{n} squared is {n * n}." for n in range(2000)), out="shards/squares")
losses("runs/stopped", stop_at=4)
assert losses("runs/stopped") == losses("runs/unbroken")
print("the resumed run has the losses of the unbroken one")
