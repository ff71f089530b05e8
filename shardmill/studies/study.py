"""A study: it plans arms, trains the runs that are not done yet, and gathers their scores."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.console import Progress, plural, report, say
from shardmill.errors import SettingError, named
from shardmill.evals.val_sets import read_val_sets
from shardmill.readers import ReadOptions
from shardmill.runs.study_results import StudyResults
from shardmill.runs.verdicts import judge
from shardmill.storage.folder import folder_at
from shardmill.storage.lock import locked
from shardmill.studies import plan as planning
from shardmill.studies.arms import Arm
from shardmill.studies.held_out import HeldOut, as_passages, without_leaks
from shardmill.studies.machines import Machines
from shardmill.studies.options import StudyOptions
from shardmill.studies.record import Record, stored_scores
from shardmill.studies.worker import ArmPlan, plan_arm, train_and_score
from shardmill.training.checkpoint.logs import MetricsLog
from shardmill.training.config.options import TEXT_SETTINGS
from shardmill.training.config.sections import SETTINGS


class PlannedArm(NamedTuple):
    arm: Arm  # with all the settings that it is given
    plan: ArmPlan


class StudyRun(NamedTuple):
    arm: Arm  # with the run's seed among its settings
    plan: ArmPlan
    folder: Path


@contextmanager
def open_study(options: StudyOptions) -> Iterator["Study"]:
    """Lock the study's folder, and start its first worker. A dry run writes nothing."""
    if not options.val_set:
        raise SettingError(f"give {named('val_set')}: the text to judge the arms by", "val_set")
    with ExitStack() as stack:
        yield Study(options, stack)


class Study:
    """Call `plan` for some arms, and then `run` or `preview` for them, as often as needed."""

    def __init__(self, options: StudyOptions, stack: ExitStack) -> None:
        self._options, self._watch = options, _Watch()
        self._machines = stack.enter_context(closing(Machines(options, self._tick)))
        size = options.val_set_size or SETTINGS["val_set_size"].default
        sets = read_val_sets(options.val_set, size, ReadOptions.from_options(options))
        self._sets = {name: as_passages(val_set) for name, val_set in sets.items()}

        self._check_lock = lambda: None
        if not options.dry_run:
            in_use = f"another process runs the study in {options.out}: wait for it"
            lock = locked(folder_at(options.out), str(options.out), name=".lock", in_use=in_use)
            self._check_lock = stack.enter_context(lock)
        self._record = Record.open(options.out)
        # Runs get the sets as JSONL files, so the options for reading them stop here.
        given = {n: value for n, value in options.values().items() if n not in TEXT_SETTINGS}
        shared = Arm.of("", given | {"val_set": None, "val_set_size": size})
        self.shared = replace(shared, settings=self._record.with_earlier_settings(shared.settings))

    def plan(self, arms: Sequence[Arm]) -> list[PlannedArm]:
        """Plan these arms. The first that a study gets decide its model and its length."""
        record, runner = self._record, self._machines.runner
        record.chosen = record.chosen or planning.choose_for_all(arms, self.shared, runner)
        whole = [planning.completed(arm, record.chosen, self.shared) for arm in arms]
        plans: list[ArmPlan] = list(runner.map(plan_arm, [(arm,) for arm in whole]))
        for own, arm, plan in zip(arms, whole, plans, strict=True):
            data = [(source.checksum, round(source.share, 9)) for source in plan.sources]
            code = {kind: function.setting["digest"] for kind, function in arm.functions.items()}
            record.add_arm(arm.name, arm.folder, own.settings, data, [plan.init_checksum, code])
        return list(map(PlannedArm, whole, plans))

    def announce(self, shown: Sequence[PlannedArm], runs: Sequence[StudyRun]) -> planning.Cost:
        """Print some arms and the held-out sets, and what is left of these runs will cost."""
        workers, threads = self._machines.share(len(runs), [run.plan for run in runs])
        new = [run.plan for run in runs if not stored_scores(run.folder)]
        val_bytes = sum(val_set.size for val_set in self._sets.values())
        cost = planning.estimate(new, val_bytes, workers, threads)
        lines = [
            *planning.describe_arms([each.arm for each in shown], [each.plan for each in shown]),
            *planning.describe_sets(self._sets),
            planning.describe_cost(cost, len(runs), new, workers),
        ]
        is_the_result = self._options.dry_run and not self._options.json
        (report if is_the_result else say)("\n".join(lines))
        return cost

    def runs_of(self, arms: Sequence[PlannedArm], seeds: Iterable[int]) -> list[StudyRun]:
        """List the runs seed by seed, so that those which are done so far are paired."""
        return [
            StudyRun(_with(arm, seed=seed), plan, self._record.run_folder(arm.folder, seed))
            for seed in seeds
            for arm, plan in arms
        ]

    def hold_out(self, runs: Sequence[StudyRun]) -> dict[str, HeldOut]:
        """Return the held-out sets, without what any of these runs may train on."""
        self._save_record()
        sources = {source.checksum: source for run in runs for source in run.plan.sources}
        searched = [] if self._options.keep_val_copies else list(sources.values())
        if any(not stored_scores(run.folder) for run in runs):
            self._machines.grow_to(self._machines.share(len(runs), [run.plan for run in runs])[0])
        held_out = without_leaks(self._sets, searched, self._record, self._machines.runner)
        for name, own in held_out.items():
            if own.left_out:
                count = f"{own.left_out:,} of {plural(len(self._sets[name].texts), 'document')}"
                say(f"{name}: leaving out {count} for all arms, since one trains on them")
        return held_out

    def train(self, runs: Sequence[StudyRun], held_out: dict[str, HeldOut]) -> None:
        """Train and score each run that lacks a score on some set."""
        self._save_record()
        workers, threads = self._machines.share(len(runs), [run.plan for run in runs])
        checksums = {own.val_set.checksum for own in held_out.values()}
        left = [run for run in runs if checksums - stored_scores(run.folder).keys()]
        self._machines.grow_to(min(workers, len(left)))
        files = {name: own.file for name, own in held_out.items()}
        tasks = [
            (
                _with(arm, val_set=files, threads=arm.settings.threads or threads),
                self._record.folder.resolve(),
                folder.resolve(),
                plan.settings.steps,
            )
            for arm, plan, folder in left
        ]
        with self._watch.showing(left):
            done = self._machines.runner.map(train_and_score, tasks)
            for run, _ in zip(left, done, strict=True):
                scores = scores_of(run, held_out).items()
                figures = ", ".join(f"{name} {bpb:.4f}" for name, bpb in scores)
                say(f"{run.arm.name}, seed {run.arm.settings.seed}: {figures} bits per byte")

    def results(
        self, runs: Sequence[StudyRun], held_out: dict[str, HeldOut], cost: planning.Cost
    ) -> StudyResults:
        """Compare each arm of these runs with the first. With no sets, there is only the plan."""
        by_arm: dict[str, list[StudyRun]] = {}
        for run in runs:
            by_arm.setdefault(run.arm.name, []).append(run)
        scores = {arm: [scores_of(run, held_out) for run in own] for arm, own in by_arm.items()}
        first, arms = runs[0].arm.name, dict[str, dict[str, Any]]()
        for name in held_out:
            baseline = [each[name] for each in scores[first]]
            for arm, by_seed in scores.items():
                bpb = [each[name] for each in by_seed]
                verdict = judge(bpb, baseline)._asdict()
                if arm == first:
                    verdict |= {"interval": [0.0, 0.0], "verdict": None}
                arms.setdefault(arm, {})[name] = {"bpb": bpb, **verdict}
        return StudyResults(
            arms=arms,
            sets={
                name: {"documents": len(text.texts), "bytes": text.size, "left_out": left_out}
                for name, (text, _, left_out) in held_out.items()
            },
            seeds=[run.arm.settings.seed for run in by_arm[first]],
            training={arm: _training(own[0].plan) for arm, own in by_arm.items()},
            cost=cost._asdict(),
            path=str(self._record.folder),
            curves={
                name: {arm: [_curve(run, text) for run in own] for arm, own in by_arm.items()}
                for name, text in held_out.items()
            },
        )

    def _save_record(self) -> None:
        self._check_lock()
        self._record.save()

    def _tick(self) -> None:
        self._check_lock()
        self._watch.update()


def scores_of(run: StudyRun, held_out: dict[str, HeldOut]) -> dict[str, float]:
    stored = stored_scores(run.folder)
    return {name: stored[own.val_set.checksum] for name, own in held_out.items()}


def _with(arm: Arm, **settings: Any) -> Arm:
    return replace(arm, settings=arm.settings.replaced(**settings))


def _training(plan: ArmPlan) -> dict[str, Any]:
    return {"tokens": plan.tokens, "epochs": {each.name: each.epochs for each in plan.sources}}


def _curve(run: StudyRun, held_out: HeldOut) -> list[dict[str, float]]:
    """Return the scores that a run logged on this very text, and then its final one."""
    checksum, points = held_out.val_set.checksum, {}
    for entry in MetricsLog(run.folder).read():
        for name, text in entry.get("val_set_text", {}).items():
            if text == checksum:
                points[entry["tokens"]] = entry["val_set_bpb"][name]
    points[run.plan.tokens] = stored_scores(run.folder)[checksum]
    return [{"tokens": tokens, "score": score} for tokens, score in points.items()]


class _Watch:
    """Shows the progress of runs in other processes, from the ends of their logs."""

    def __init__(self) -> None:
        self._tokens: dict[Path, int] = {}  # by each run's folder
        self._progress: Progress | None = None

    @contextmanager
    def showing(self, runs: Sequence[StudyRun]) -> Iterator[None]:
        self._tokens = {run.folder: MetricsLog(run.folder).last_tokens() for run in runs}
        total, done = sum(run.plan.tokens for run in runs), sum(self._tokens.values())
        with Progress("study", total, "tokens", done) as self._progress:
            yield
        self._tokens, self._progress = {}, None

    def update(self) -> None:
        if self._progress:
            before = sum(self._tokens.values())
            self._tokens = {run: MetricsLog(run).last_tokens() for run in self._tokens}
            self._progress.advance(max(sum(self._tokens.values()) - before, 0))
