"""What each recipe learns from the same tokens, and how soon the default matches GPT-2 with AdamW.

python -m benchmarks learning                  the time to the baseline's loss, at the tuned rates
python -m benchmarks.learning DATASET FOLDER   tune every recipe; write learning.md and learning.png

The sweep notes each finished run in FOLDER/learning.json, so the same command carries on.
"""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.measure import measure
from benchmarks.table import Row
from shardmill.cli.parser import Parser
from shardmill.console import say, short

STEPS, VOCAB_SIZE = 400, 4096
SHORTER_STEPS = (80, 100, 120, 160, 200)
SHARED_FLAGS = "--batch-size 8 --seq-len 256 --device cpu --val-tokens 32768 --val-every 50"


@dataclass(frozen=True)
class Recipe:
    name: str
    flags: str
    lr: float  # the best that the sweep found, and where it starts


BASELINE = Recipe("GPT-2, AdamW", "--model tiny --optimizer adamw", 0.004)
DEFAULT = Recipe("Default recipe", "--model speedrun-tiny", 0.01)
RECIPES = (
    BASELINE,
    DEFAULT,
    Recipe("GPT-2, Muon", "--model tiny --optimizer muon", 0.008),
    Recipe("GPT-2, Sophia", "--model tiny --optimizer sophia", 0.0005),
    Recipe("GPT-2, Sophia, rho 1", "--model tiny --optimizer sophia --sophia-rho 1", 0.0005),
    Recipe("GPT-2, AdamW, LFR", "--model tiny --optimizer adamw --curriculum lfr", 0.002),
)


@dataclass(frozen=True)
class Result:
    lr: float
    curve: list[dict[str, Any]]  # the entries of metrics.jsonl that have a validation

    @property
    def last(self) -> dict[str, Any]:
        return self.curve[-1]

    @property
    def loss(self) -> float:
        return self.last["val_loss"]


@dataclass(frozen=True)
class Experiment:
    dataset: Path
    folder: Path

    def train(self, recipe: Recipe, lr: float, steps: int = STEPS) -> Result:
        flags, record = f"{recipe.flags} --lr {lr:g} --steps {steps}", self.folder / "learning.json"
        curves = json.loads(record.read_text()) if record.exists() else {}
        if flags not in curves:
            with tempfile.TemporaryDirectory(dir=self.folder) as out:
                command = [sys.executable, "-m", "train", "--shards", self.dataset, "--out", out]
                measure([*command, *flags.split(), *SHARED_FLAGS.split()])
                curves[flags] = _validations(Path(out))
            lines = (f"{json.dumps(name)}: {json.dumps(curve)}" for name, curve in curves.items())
            record.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        result = Result(lr, curves[flags])
        say(f"{recipe.name}, lr {lr:g}, {steps} steps: validation loss {result.loss:.4f}")
        return result

    def tune(self, recipe: Recipe) -> list[Result]:
        """Double and halve the rate until the best one has a worse one on each side."""
        results = {recipe.lr: self.train(recipe, recipe.lr)}
        while True:
            best = _best(list(results.values())).lr
            untried = [lr for lr in (best * 2, best / 2) if lr not in results]
            if not untried:
                return [results[lr] for lr in sorted(results)]
            results[untried[0]] = self.train(recipe, untried[0])

    def shortest_default(self, lr: float, loss: float) -> list[Result]:
        """Run the default ever longer, each time with a whole schedule, until it reaches `loss`."""
        results = []
        for steps in SHORTER_STEPS:
            results.append(self.train(DEFAULT, lr, steps))
            if results[-1].loss <= loss:
                break
        return results


def run(corpus: Path, work: Path) -> list[Row]:
    with tempfile.TemporaryDirectory(dir=work) as folder:
        experiment = Experiment(_fitted_dataset(corpus, work), Path(folder))
        baseline = experiment.train(BASELINE, BASELINE.lr)
        default = experiment.shortest_default(DEFAULT.lr, baseline.loss)[-1]

    def shown(result: Result) -> str:
        tokens, seconds = short(result.last["tokens"]), result.last["seconds"]
        return f"{result.loss:.3f} after {seconds:.0f} s of training ({tokens} tokens)"

    share = default.last["seconds"] / baseline.last["seconds"]
    ratio = f"{share:.2f} of the time" if default.loss <= baseline.loss else "not reached"
    job = "Wall time to the baseline's validation loss"
    return [Row(job, shown(default), "GPT-2 with AdamW, rate tuned", shown(baseline), ratio)]


def main() -> None:
    parser = Parser("python -m benchmarks.learning", __doc__)
    parser.add_argument("dataset", type=Path, help="prepared with a small fitted vocabulary")
    parser.add_argument("folder", type=Path, help="for the runs, the table and the plot")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    experiment = Experiment(args.dataset, args.folder)
    sweeps = {recipe: experiment.tune(recipe) for recipe in RECIPES}
    shorter = experiment.shortest_default(_best(sweeps[DEFAULT]).lr, _best(sweeps[BASELINE]).loss)
    table = _table(sweeps, shorter)
    (args.folder / "learning.md").write_text(table + "\n")
    _plot(sweeps, shorter, args.folder / "learning.png")
    print(table)


def _fitted_dataset(corpus: Path, work: Path) -> Path:
    tokenizer, dataset = work / f"tok{VOCAB_SIZE}.json", work / f"fit{VOCAB_SIZE}"
    if not tokenizer.exists():
        fit = ["fit-tokenizer", corpus, "--vocab-size", VOCAB_SIZE, "--out", tokenizer]
        measure([sys.executable, "-m", "shardmill", *fit])
    if not (dataset / "manifest.json").exists():
        measure([sys.executable, "-m", "prep", corpus, "--tokenizer", tokenizer, "--out", dataset])
    return dataset


def _validations(run: Path) -> list[dict[str, Any]]:
    entries = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    kept = ("tokens", "seconds", "val_loss", "val_bpb", "unclipped")
    return [{n: round(e[n], 4) for n in kept if n in e} for e in entries if "val_loss" in e]


def _best(results: list[Result]) -> Result:
    return min(results, key=lambda result: result.loss)


def _table(sweeps: dict[Recipe, list[Result]], shorter: list[Result]) -> str:
    def line(name: str, results: list[Result]) -> str:
        best = _best(results)
        others = ", ".join(f"{r.lr:g}: {r.loss:.3f}" for r in results if r is not best)
        cells = [name, short(best.last["tokens"]), f"{best.lr:g}", f"{best.loss:.3f}"]
        return "| " + " | ".join([*cells, f"{best.last['val_bpb']:.3f}", others]) + " |"

    lines = ["| Recipe | Tokens | Rate | Validation loss | Bits per byte | Other rates |"]
    lines += ["|---|---|---|---|---|---|"]
    lines += [line(recipe.name, results) for recipe, results in sweeps.items()]
    return "\n".join(lines + [line(f"{DEFAULT.name}, shorter", [result]) for result in shorter])


def _plot(sweeps: dict[Recipe, list[Result]], shorter: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), dpi=100, layout="constrained")
    by_tokens, by_rate = figure.subplots(1, 2, sharey=True)
    for recipe, results in sweeps.items():
        points = [(entry["tokens"], entry["val_loss"]) for entry in _best(results).curve]
        by_tokens.plot(*zip(*points, strict=True), marker=".", label=recipe.name)
        by_rate.plot([r.lr for r in results], [r.loss for r in results], marker=".")
    ends = [r.last["tokens"] for r in shorter], [r.loss for r in shorter]
    by_tokens.scatter(*ends, color="C1", marker="*", s=70, label="Default, ends of shorter runs")
    by_tokens.axhline(_best(sweeps[BASELINE]).loss, color="C0", linestyle=":", linewidth=1)
    by_tokens.set(xlabel="tokens", ylabel="validation loss", title="At the best rate", xlim=0)
    by_tokens.xaxis.set_major_formatter(lambda tokens, _: short(tokens))
    by_rate.set(xlabel="peak learning rate", xscale="log", title="At the end, by rate")
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    for axes in (by_tokens, by_rate):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.savefig(path)


if __name__ == "__main__":
    main()
