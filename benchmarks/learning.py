"""What each recipe learns from the same tokens, and how soon the default matches a baseline.

python -m benchmarks learning                         the time to each baseline's score
python -m benchmarks.learning DATASET FOLDER [STUDY]  the studies below, each through `ablate`

The studies share FOLDER, so an arm that is in several is trained once, and the command resumes.
"""

import functools
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import shardmill
from benchmarks.measure import measure
from benchmarks.table import Row
from shardmill.cli.dispatch import run_command
from shardmill.cli.parser import Parser
from shardmill.console import short
from shardmill.model.config import PRESETS
from shardmill.model.plus import PlusGPT
from shardmill.training.plan.learning import RECIPE, RECIPE_SCHEDULE

Arms = dict[str, dict[str, Any]]

VOCAB_SIZE, STEPS, SHORTER_STEPS = 4096, 400, (90, 110, 140, 200)
SHARED = {"batch_size": 8, "seq_len": 256, "device": "cpu", "val_set_size": "128kB"}
QUICK_SCORING = {"val_set_size": "64kB", "val_every": 1000, "val_tokens": 2048}  # at the end only
# With GPT-2's vocabulary: the full softmax's default length, and then the sampled one's and more.
GPT2_STEPS, SAMPLED_STEPS = 87, (108, 130)
FULL_SOFTMAX = {"sampled_softmax": False}

# For each part of the default recipe, the settings that turn it off. Plain Muon has none of them.
WITHOUT: Arms = {
    "no rates by role": {"embedding_lr_mult": 1, "vector_lr_mult": 1},
    "no decay by role": {"weight_decay": 0.1},
    "usual betas and epsilon": {"betas": (0.9, 0.95), "adam_eps": 1e-8},
    "no momentum warm-up": {"momentum_warmup": 0},
    "cooldown of 0.6": {"cooldown": 0.6},
}
PLAIN = {name: value for settings in WITHOUT.values() for name, value in settings.items()}
PLUS = {"model": "speedrun-plus-tiny"}
PARTS_OF_PLUS = {"shortcut": "shortcut", "value embeddings": "values", "bigram table": "bigram"}
# GPT-2 with each optimizer, at the best rate that doubling and halving found.
OPTIMIZERS: Arms = {
    "AdamW": {"model": "tiny", "optimizer": "adamw", "lr": 0.004},
    "Muon": {"model": "tiny", "optimizer": "muon", "lr": 0.008},
    "Sophia": {"model": "tiny", "optimizer": "sophia", "lr": 0.0005},
    "Sophia, rho 1": {"model": "tiny", "optimizer": "sophia", "sophia_rho": 1, "lr": 0.0005},
    "AdamW, LFR": {"model": "tiny", "optimizer": "adamw", "curriculum": "lfr", "lr": 0.002},
}


def plus_without(part: str, vocab_size: int) -> PlusGPT:
    """Return speedrun-plus with one part frozen at values that have no effect."""
    model = PlusGPT(replace(PRESETS["speedrun-plus-tiny"], vocab_size=vocab_size))
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.requires_grad_(False)
            if parameter.ndim == 2:
                parameter.zero_()
    return model


def studies(steps: int, vocab_size: int) -> dict[str, Arms]:
    """Return each study's arms. The others are compared with the first."""
    recipes = {
        "plain Muon": PLAIN,
        "default, 85% as long": {"steps": round(0.85 * steps)},
        "plus, 60% as long": PLUS | {"steps": round(0.6 * steps)},
    }
    softmaxes = {
        "sampled, 125% as long": {"sampled_softmax": True, "steps": round(1.25 * steps)},
        "full softmax": FULL_SOFTMAX,
    }
    own_model = RECIPE | RECIPE_SCHEDULE | {"optimizer": "muon"}
    return {
        "recipes": recipes,
        "wide": _wide(recipes),
        # The last arm of each takes about as much time as the first.
        "softmax": softmaxes | {"full, 38% as long": FULL_SOFTMAX | {"steps": round(0.38 * steps)}},
        "wide-softmax": _wide(
            softmaxes | {"full, 50% as long": FULL_SOFTMAX | {"steps": steps // 2}}
        ),
        "parts": {"default": {}} | WITHOUT,
        "batch": {
            "large batch": {"batch_size": 32},
            "large batch, same rate": {"batch_size": 32, "lr": 0.0098},
        },
        "plus": {"plus": PLUS}
        | {
            f"no {name}": own_model | {"model": functools.partial(plus_without, part, vocab_size)}
            for name, part in PARTS_OF_PLUS.items()
        },
        "optimizers": OPTIMIZERS | {"plain Muon, 25% as long": PLAIN | {"steps": steps // 4}},
        "rates": {
            f"{arm} x {factor}" if factor != 1 else arm: own | {"lr": factor * own["lr"]}
            for arm, own in OPTIMIZERS.items()
            for factor in (1, 0.5, 2)
        },
    }


def _wide(arms: Arms) -> Arms:
    return {f"wide {arm}": own | {"width": 256, "heads": 2} for arm, own in arms.items()}


def ablate(arms: Arms, dataset: Path, folder: Path, **more: Any) -> Any:
    sets = {"val": dataset}
    return shardmill.ablate(arms, shards=dataset, val_set=sets, out=folder, **SHARED | more)


def run(corpus: Path, work: Path) -> list[Row]:
    adamw = OPTIMIZERS["AdamW"] | {"steps": STEPS}
    full = FULL_SOFTMAX | {"steps": GPT2_STEPS}
    return [
        _time_to_match(
            "Wall time to the baseline's bits per byte",
            _fitted_dataset(corpus, work),
            ("GPT-2 with AdamW, rate tuned", adamw),
            SHORTER_STEPS,
        ),
        _time_to_match(
            "Time to the full softmax's score, GPT-2's vocabulary",
            work / "gpt2",
            ("the same recipe with the full softmax", full),
            SAMPLED_STEPS,
        ),
    ]


def _time_to_match(
    job: str, dataset: Path, baseline: tuple[str, dict[str, Any]], lengths: Sequence[int]
) -> Row:
    """Train the default ever longer, each time with a whole schedule, until it matches."""
    peer, settings = baseline
    with tempfile.TemporaryDirectory(dir=dataset.parent) as folder:
        for steps in lengths:
            arms = {"baseline": settings, f"default-{steps}": {"steps": steps}}
            study = ablate(arms, dataset, Path(folder), seeds=1, workers=1, **QUICK_SCORING)
            scores = [study.arms[arm]["val"]["bpb"][0] for arm in arms]
            if scores[1] <= scores[0]:
                break
        ends = [shardmill.Run(Path(folder, "arms", arm, "seed-0")).metrics[-1] for arm in arms]
    theirs, ours = (
        f"{score:.3f} after {end['seconds']:.0f} s of training ({short(end['tokens'])} tokens)"
        for score, end in zip(scores, ends, strict=True)
    )
    share = ends[1]["seconds"] / ends[0]["seconds"]
    ratio = f"{share:.2f} of the time" if scores[1] <= scores[0] else "not reached"
    return Row(job, ours, peer, theirs, ratio)


def main() -> None:
    names = list(studies(STEPS, VOCAB_SIZE))
    parser = Parser("python -m benchmarks.learning", __doc__)
    parser.add_argument("dataset", type=Path, help="in a small vocabulary, or GPT-2's for softmax")
    parser.add_argument("folder", type=Path, help="for the runs")
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_intermixed_args()
    for name in set(flags.names).difference(names):
        parser.error(f"there is no study {name}")

    by_name = studies(flags.steps, shardmill.open(flags.dataset).vocab_size)
    for name in flags.names or names:
        length = {"steps": flags.steps, "seeds": flags.seeds}
        print(f"{name}\n{ablate(by_name[name], flags.dataset, flags.folder, **length)!r}\n")


def _fitted_dataset(corpus: Path, work: Path) -> Path:
    tokenizer, dataset = work / f"tok{VOCAB_SIZE}.json", work / f"fit{VOCAB_SIZE}"
    if not tokenizer.exists():
        fit = ["fit-tokenizer", corpus, "--vocab-size", VOCAB_SIZE, "--out", tokenizer]
        measure([sys.executable, "-m", "shardmill", *fit])
    if not (dataset / "manifest.json").exists():
        measure([sys.executable, "-m", "prep", corpus, "--tokenizer", tokenizer, "--out", dataset])
    return dataset


if __name__ == "__main__":
    run_command(main)
