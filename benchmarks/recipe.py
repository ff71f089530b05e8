"""What the default recipe and speedrun-plus gain over plain Muon, and what each part does.

python -m benchmarks.recipe DATASET FOLDER    about five hours on one core; prints the tables

Each result is a line of FOLDER/recipe.jsonl, so the same command carries on. A recipe is run at two
lengths, each with its whole schedule. Any other loss is turned into the steps that this recipe
would need for it, on a line through those two in the logarithm of the steps.
"""

import json
import math
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

import shardmill
from shardmill.cli.parser import Parser
from shardmill.model.config import PRESETS
from shardmill.model.plus import PlusGPT
from shardmill.training.plan.learning import RECIPE, RECIPE_SCHEDULE

SEEDS = (0, 1, 2)
SHARED = {"batch_size": 8, "seq_len": 256, "val_tokens": 32768, "val_every": 10**6}
MACHINE = {"device": "cpu", "threads": 1}
TIMED_ROUNDS, TIMED_STEPS = 5, 8


@dataclass(frozen=True)
class Variant:
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    frozen: str | None = None  # these parameters of speedrun-plus are held where they do nothing

    def but(self, name: str, frozen: str | None = None, **settings: Any) -> "Variant":
        return Variant(f"{self.name}: {name}", self.settings | settings, frozen)


# For each part of the recipe, the settings that turn it off. Plain Muon has none of them.
WITHOUT: dict[str, dict[str, Any]] = {
    "rates by role": {"embedding_lr_mult": 1, "vector_lr_mult": 1},
    "decay by role": {"weight_decay": 0.1},
    "Adam's betas and epsilon": {"betas": (0.9, 0.95), "adam_eps": 1e-8},
    "momentum warm-up": {"momentum_warmup": 0},
    "longer cooldown": {"cooldown": 0.6},
}
PLAIN = Variant("plain Muon", {k: v for old in WITHOUT.values() for k, v in old.items()})
DEFAULT = Variant("default")
PLUS = Variant("plus", {"model": "speedrun-plus-tiny"})
LARGE_BATCH = Variant("four times the batch", {"batch_size": 32})
PARTS = {"embedding shortcut": "shortcut", "value embeddings": "values", "bigram table": "bigram"}

PLAIN_STEPS = 400
# A recipe, the two lengths that it is run at, and its variants that each lack one part.
STUDIES = [
    (DEFAULT, (340, 280), [DEFAULT.but(f"no {name}", **old) for name, old in WITHOUT.items()]),
    (PLUS, (240, 180), [PLUS.but(f"no {name}", frozen) for name, frozen in PARTS.items()]),
    (LARGE_BATCH, (85, 70), [LARGE_BATCH.but("no scaling of the rate", lr=0.0098)]),
]
WIDE = [
    (variant.but("twice the width", width=256, heads=2), steps)
    for variant, steps in [(PLAIN, PLAIN_STEPS), (DEFAULT, 340), (PLUS, 240)]
]
RUNS = [
    (PLAIN, PLAIN_STEPS),
    *((whole, steps) for whole, lengths, _ in STUDIES for steps in lengths),
    *((variant, lengths[0]) for _, lengths, variants in STUDIES for variant in variants),
    *WIDE,
]


class Experiment:
    def __init__(self, dataset: Path, folder: Path) -> None:
        self._dataset, self._folder, self._record = dataset, folder, folder / "recipe.jsonl"

    def loss(self, variant: Variant, steps: int, seed: int) -> float:
        key = {"variant": variant.name, "steps": steps, "seed": seed}
        if not self._noted(key):
            self._note(key | {"val_loss": round(self._train(variant, steps, seed)["val_loss"], 4)})
        return self._noted(key)[0]["val_loss"]

    def time_steps(self) -> None:
        """Time short runs of all variants in turn, so that a drift in speed affects them alike."""
        for number in range(TIMED_ROUNDS):
            for variant in {variant.name: variant for variant, _ in RUNS}.values():
                if not self._noted(key := {"variant": variant.name, "round": number}):
                    self._note(key | {"seconds": round(self._time_step(variant), 4)})

    def seconds(self, variant: Variant) -> float:
        """Return the median time of one step."""
        return median(e["seconds"] for e in self._noted({"variant": variant.name}) if "round" in e)

    def steps_for(self, loss: float, whole: Variant, lengths: tuple[int, int], seed: int) -> float:
        (long, short), (low, high) = lengths, (self.loss(whole, n, seed) for n in lengths)
        return long * math.exp(math.log(short / long) * (loss - low) / (high - low))

    def _time_step(self, variant: Variant) -> float:
        ends: list[float] = []
        self._train(variant, TIMED_STEPS + 1, 0, [lambda *_: ends.append(time.perf_counter())])
        return median(ends[n] - ends[n - 1] for n in range(1, TIMED_STEPS))

    def _train(self, variant: Variant, steps: int, seed: int, callbacks: Any = ()) -> dict:
        settings = SHARED | MACHINE | variant.settings | {"steps": steps, "seed": seed}
        if callbacks:
            settings["val_tokens"] = 256
        if variant.frozen:
            torch.manual_seed(seed)
            model = self._without(variant.frozen)
            settings |= RECIPE | RECIPE_SCHEDULE | {"model": model, "optimizer": "muon"}
        with tempfile.TemporaryDirectory(dir=self._folder) as out:
            run = shardmill.train(self._dataset, out=out, callbacks=callbacks, **settings)
            return run.metrics[-1]

    def _without(self, part: str) -> PlusGPT:
        vocab_size = shardmill.open(self._dataset).vocab_size
        model = PlusGPT(replace(PRESETS["speedrun-plus-tiny"], vocab_size=vocab_size))
        for name, parameter in model.named_parameters():
            if part in name:
                parameter.requires_grad_(False)
                if parameter.ndim == 2:
                    parameter.zero_()
        return model

    def _noted(self, key: dict[str, Any]) -> list[dict[str, Any]]:
        lines = self._record.read_text().splitlines() if self._record.exists() else []
        return [entry for entry in map(json.loads, lines) if key.items() <= entry.items()]

    def _note(self, entry: dict[str, Any]) -> None:
        with self._record.open("a") as file:
            print(json.dumps(entry), file=file)


def tables(experiment: Experiment) -> str:
    def spread(values: list[float], form: str) -> str:
        return f"{fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    def losses(variant: Variant, steps: int) -> list[float]:
        return [experiment.loss(variant, steps, seed) for seed in SEEDS]

    def shares(whole: Variant, lengths: Any, other: Variant, steps: int) -> str:
        """Return the share of `other`'s tokens and time that `whole` needs for its loss."""
        tokens = [
            experiment.steps_for(loss, whole, lengths, seed) / steps
            for seed, loss in zip(SEEDS, losses(other, steps), strict=True)
        ]
        cost = experiment.seconds(whole) / experiment.seconds(other)
        return f"{spread(tokens, '.0%')} | {spread([share * cost for share in tokens], '.0%')}"

    lines = ["| Run | Steps | Validation loss | Seconds a step |", "|---|---|---|---|"]
    for variant, steps in RUNS:
        loss, seconds = spread(losses(variant, steps), ".3f"), experiment.seconds(variant)
        lines.append(f"| {variant.name} | {steps} | {loss} | {seconds:.3f} |")
    lines += ["", "| This | needs for the loss of | of its tokens | of its time |"]
    lines.append("|---|---|---|---|")
    pairs = [(whole, lengths, PLAIN, PLAIN_STEPS) for whole, lengths, _ in STUDIES[:2]]
    pairs += [(whole, n, other, n[0]) for whole, n, others in STUDIES for other in others]
    lines += [f"| {pair[0].name} | {pair[2].name} | {shares(*pair)} |" for pair in pairs]
    return "\n".join(lines)


def main() -> None:
    parser = Parser("python -m benchmarks.recipe", __doc__)
    parser.add_argument("dataset", type=Path, help="prepared with a small fitted vocabulary")
    parser.add_argument("folder", type=Path, help="for recipe.jsonl")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    experiment = Experiment(args.dataset, args.folder)
    for variant, steps in RUNS:
        for seed in SEEDS:
            experiment.loss(variant, steps, seed)
    experiment.time_steps()
    print(tables(experiment))


if __name__ == "__main__":
    main()
