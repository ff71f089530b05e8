"""`shardmill tune-mix`: proposes the weights of a mix from trials, and checks the proposal."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from shardmill.calls import Facts, operation
from shardmill.console import printable, say, short, side_by_side
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.runs.study_results import PLOT_FILE, StudyResults
from shardmill.sources import Source
from shardmill.studies.ablate import how_to_read
from shardmill.studies.arms import Arm
from shardmill.studies.mixes.draw import draw_mixes
from shardmill.studies.mixes.model import MixModel
from shardmill.studies.mixes.proposal import propose
from shardmill.studies.mixes.validation import held_out_predictions, spearman
from shardmill.studies.options import TuneMixOptions
from shardmill.studies.study import open_study, scores_of
from shardmill.studies.worker import ArmPlan
from shardmill.training.plan.length import MOST_EPOCHS

_TRIALS_FOR_A_SOURCE = 5
_BELOW_THE_CAP = 0.998  # weights are rounded to four digits, which must not lift one past its cap


@dataclass(frozen=True)
class TunedMix(Facts):
    """The proposal, and the evidence for it. A dry run has only natural shares and the cost."""

    shards: list[str]  # the proposal as PATH:WEIGHT, which train's `shards` takes
    # By source: its "natural" and "proposed" shares, and its "epochs" in the target run.
    sources: dict[str, dict[str, float]]
    target_tokens: int
    trials: list[dict[str, Any]]  # each one's "weights", and its "bpb" and "predicted" by set
    # By set, on trials that were left out of the fit: the "spearman" and the "mean_error".
    prediction: dict[str, dict[str, float]]
    check: StudyResults  # the arms "natural" and "proposed", with seeds that no trial had


@operation(TuneMixOptions)
def tune_mix(options: TuneMixOptions) -> TunedMix:
    """Propose the weights of a mix that scores best on the held-out sets, and check it.

    >>> size = {"steps": 2, "seq_len": 32, "batch_size": 2, "layers": 1, "val_set_size": "2kB"}
    >>> data, sets = ["shards/web", "shards/code"], {"code": "shards/code"}
    >>> mix = shardmill.tune_mix(data, val_set=sets, out="runs/mix", trials=4, seeds=1, **size)
    >>> [source.rpartition(":")[0] for source in mix.shards]
    ['shards/web', 'shards/code']
    """
    options = options.with_file()
    sources, count = _sources_and_trials(options)
    with open_study(options) as study:
        first_seed, seeds = study.seeds[0], [seed + 1 for seed in study.seeds]
        (natural,) = study.plan([_arm("natural", sources, None)])
        sizes = np.array([source.tokens for source in natural.plan.sources])
        shares, target = sizes / sizes.sum(), options.target_tokens or natural.plan.tokens
        caps = _caps(natural.plan, target, options.max_epochs or MOST_EPOCHS)

        # The trials share one seed, so that only their weights differ.
        mixes = _rounded(draw_mixes(shares, caps, count, first_seed))
        arms = [_arm(f"trial {number}", sources, mix) for number, mix in enumerate(mixes, 1)]
        trials = study.runs_of(study.plan(arms), [first_seed])
        # The proposal is not known yet, and will cost as much as the natural mix.
        check = study.runs_of([natural, natural], seeds)
        cost = study.announce([natural], trials + check)
        names = [source.name for source in sources]
        by_source = {
            name: {"natural": share} for name, share in zip(names, shares.tolist(), strict=True)
        }
        if options.dry_run:
            return TunedMix([], by_source, target, [], {}, study.results(check[::2], {}, cost))

        held_out = study.hold_out(trials + check)
        study.train(trials, held_out)
        scores = np.array([list(scores_of(run, held_out).values()) for run in trials])
        weights = _rounded(propose(MixModel.fit(mixes, scores), shares, caps))

        # New seeds, so that the luck of the trials' seed does not count for the proposal again.
        check = study.runs_of([natural, *study.plan([_arm("proposed", sources, weights)])], seeds)
        study.train(check, held_out)
        results = study.results(check, held_out, cost)
        results.save()

    for name, weight, size in zip(names, weights.tolist(), sizes.tolist(), strict=True):
        by_source[name] |= {"proposed": weight, "epochs": weight * target / size}
    predicted = held_out_predictions(mixes, scores)

    def by_set(values: np.ndarray) -> dict[str, float]:
        return dict(zip(held_out, values.tolist(), strict=True))

    return TunedMix(
        shards=[f"{name}:{own['proposed']:g}" for name, own in by_source.items()],
        sources=by_source,
        target_tokens=target,
        trials=[
            {"weights": mix.tolist(), "bpb": by_set(own), "predicted": by_set(guess)}
            for mix, own, guess in zip(mixes, scores, predicted, strict=True)
        ],
        prediction={
            name: {"spearman": spearman(own, guess), "mean_error": float(abs(own - guess).mean())}
            for name, own, guess in zip(held_out, scores.T, predicted.T, strict=True)
        },
        check=results,
    )


def print_mix(mix: TunedMix, options: TuneMixOptions) -> None:
    if options.json:
        print(json.dumps(mix, indent=1))
        return
    if not mix.shards:
        return
    headings = ["natural", "proposed", f"epochs in {short(mix.target_tokens)} tokens"]
    shares = {
        name: [f"{own['natural']:.1%}", f"{own['proposed']:.1%}", f"{own['epochs']:.3g}"]
        for name, own in mix.sources.items()
    }
    accuracy = "\n".join(
        f"{name}: it ranked trials that it had not seen with a Spearman correlation of "
        f"{own['spearman']:.2f}, and was off by {own['mean_error']:.4f} bits per byte on average"
        for name, own in mix.prediction.items()
    )
    parts = [
        f"\nA model was fitted to {len(mix.trials)} trials.\n{accuracy}",
        side_by_side(headings, [shares]),
        mix.check.table(),
        how_to_read(mix.check),
        f"--shards {shlex.join(mix.shards)}",
    ]
    print(printable("\n\n".join(parts)))
    say(f"the check is plotted in {options.out / PLOT_FILE}")


def _sources_and_trials(options: TuneMixOptions) -> tuple[Sequence[Source], int]:
    sources = options.data or ()
    names = {source.name for source in sources}
    if len(names) < max(len(sources), 2):
        raise SettingError(f"give {named('data')} two datasets or more, each once", "data")
    count = options.trials or _TRIALS_FOR_A_SOURCE * len(sources)
    if count < len(sources) + 2:
        raise SettingError(
            f"{named('trials', count)} are too few to fit a model of {len(sources)} sources and "
            f"to test it: give {len(sources) + 2} or more",
            "trials",
        )
    return sources, count


def _caps(natural: ArmPlan, target: int, max_epochs: float) -> np.ndarray:
    """Return the most share of each source, so that neither a trial nor the target repeats more."""
    sizes = np.array([source.tokens for source in natural.sources])
    tokens = max(target, natural.tokens)
    caps = _BELOW_THE_CAP * max_epochs * sizes / tokens
    if caps.sum() <= 1.01:
        length = "target_tokens" if target > natural.tokens else "tokens"
        raise ShardmillError(
            f"{short(tokens)} tokens take {tokens / sizes.sum():.3g} passes over all the data, "
            f"which leaves no weights to choose: lower {named(length)}, or raise "
            f"{named('max_epochs')} from {max_epochs:g}"
        )
    return np.minimum(caps, 1)


def _rounded(shares: np.ndarray) -> np.ndarray:
    """Round to four digits, and below a millionth to 0, so that what is printed is what is run."""
    return np.vectorize(lambda share: float(f"{round(share, 6):.4g}"))(shares)


def _arm(name: str, sources: Sequence[Source], weights: np.ndarray | None) -> Arm:
    """Make the arm of a mix. Its weights name its folder, so other weights get new runs."""
    if weights is None:
        return Arm.of(name, {"shards": sources})
    shards = [Source(each.location, w) for each, w in zip(sources, weights.tolist(), strict=True)]
    folder = f"mix-{xxhash.xxh3_64_hexdigest(weights.tobytes())[:8]}"
    return replace(Arm.of(name, {"shards": shards}), folder=folder)
