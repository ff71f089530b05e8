"""`shardmill ablate`: a fair study of the arms that the user gives."""

import json
from collections.abc import Iterable
from itertools import compress

from shardmill.calls import operation
from shardmill.console import plural, printable, say
from shardmill.errors import ShardmillError, named
from shardmill.runs.study_results import PLOT_FILE, StudyResults
from shardmill.studies.arms import read_arms
from shardmill.studies.options import AblateOptions
from shardmill.studies.study import PlannedArm, open_study
from shardmill.training.plan.length import MOST_EPOCHS


@operation(AblateOptions)
def ablate(options: AblateOptions) -> StudyResults:
    """Train each arm with each seed, and say how it differs from the first on each held-out set.

    `arms` is a dict from each name to what train takes as `shards`, or to a dict of train's
    keywords. `model` may be a function with no arguments that makes a module, and `optimizer` a
    function as in train. The same call carries on, and trains only the runs that are new.

    >>> arms = {"web": "shards/web", "mixed": {"shards/web": 3, "shards/code": 1}}
    >>> size = {"steps": 2, "seq_len": 32, "batch_size": 2, "layers": 1, "val_set_size": "2kB"}
    >>> study = shardmill.ablate(arms, val_set={"code": "shards/code"}, out="runs/study", **size)
    >>> list(study.arms["mixed"]["code"])
    ['bpb', 'difference', 'interval', 'verdict']
    """
    options = options.with_file()
    with open_study(options) as study:
        given = read_arms(options.arms, study.shared)
        gets_old_length = [study.is_added(arm) and not arm.settings.has_length for arm in given]
        arms = study.plan(given)
        if not study.shared.settings.has_length:
            _refuse_many_repeats(compress(arms, gets_old_length))
        runs = study.runs_of(arms, study.seeds)
        cost = study.announce(arms, runs)
        if options.dry_run:
            return study.results(runs, {}, cost)
        held_out = study.hold_out(runs)
        study.train(runs, held_out)
        results = study.results(runs, held_out, cost)
        results.save()
    return results


def _refuse_many_repeats(arms: Iterable[PlannedArm]) -> None:
    """Stop where a default length that suited earlier arms is too long for a new one."""
    for arm, plan in arms:
        source = max(plan.sources, key=lambda source: source.epochs)
        if source.epochs > MOST_EPOCHS:
            raise ShardmillError(
                f"the arm {arm.name} would make {source.epochs:.3g} passes over {source.name}, at "
                "the length that earlier arms set. To allow that, give "
                f"{named('tokens', plan.tokens)}. For a shorter study, give another {named('out')}"
            )


def print_results(results: StudyResults, options: AblateOptions) -> None:
    if options.json:
        print(json.dumps(results, indent=1))
    elif results.arms:
        print(printable(f"\n{results.table()}\n\n{how_to_read(results)}"))
        say(f"the scores are plotted in {options.out / PLOT_FILE}")


def how_to_read(results: StudyResults) -> str:
    seeds = plural(len(results.seeds), "seed")
    text = f"Lower is better. Differences are from {next(iter(results.arms))}, over {seeds}."
    verdicts = {each["verdict"] for by_set in results.arms.values() for each in by_set.values()}
    if "cannot tell" in verdicts:
        text += f" More {named('seeds')} narrow the intervals, and only the new runs are trained."
    return text
