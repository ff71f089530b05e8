"""A study: it plans arms, trains the runs that are not done yet, and gathers their scores."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.console import report, say
from shardmill.evals.tasks import TASKS
from shardmill.option_groups import VAL_SET_SIZE
from shardmill.runs.study_results import StudyResults
from shardmill.runs.verdicts import judge
from shardmill.storage.folder import folder_at
from shardmill.storage.lock import locked
from shardmill.studies import plan as planning
from shardmill.studies.arms import Arm
from shardmill.studies.held_out import HeldOut, read_held_out, without_leaks, write_set
from shardmill.studies.machines import Machines
from shardmill.studies.options import DEFAULT_SEEDS, StudyOptions
from shardmill.studies.progress import RunProgress
from shardmill.studies.record import Record, stored_scores
from shardmill.studies.worker import ArmPlan, plan_arm, train_and_score
from shardmill.training.checkpoint.logs import MetricsLog
from shardmill.training.config.options import TEXT_SETTINGS

# The study reads these itself. Its runs get only what is left of the sets and tasks.
_READ_HERE = ("val_set", *TEXT_SETTINGS, "task", *TASKS, "eval_limit")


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
    with ExitStack() as stack:
        yield Study(options, stack)


class Study:
    """Call `plan` for some arms, list their runs, and then `hold_out`, `train` and `results`."""

    def __init__(self, options: StudyOptions, stack: ExitStack) -> None:
        self._options, self._progress = options, RunProgress()
        self._machines = stack.enter_context(closing(Machines(options, self._tick)))
        size = options.val_set_size or VAL_SET_SIZE
        self._held_out = read_held_out(options, size)

        self._check_lock = lambda: None
        if not options.dry_run:
            in_use = f"another process runs the study in {options.out}: wait for it"
            lock = locked(folder_at(options.out), str(options.out), name=".lock", in_use=in_use)
            self._check_lock = stack.enter_context(lock)
        self._record = Record.open(options.out)
        given = {name: value for name, value in options.values().items() if name not in _READ_HERE}
        shared = Arm.of("", given | {"val_set_size": size})
        self.shared = replace(shared, settings=self._record.with_earlier_settings(shared.settings))

    @property
    def seeds(self) -> range:
        first = self.shared.settings.seed or 0
        return range(first, first + (self._options.seeds or DEFAULT_SEEDS))

    def is_added(self, arm: Arm) -> bool:
        """Whether an arm that is not planned yet would get a length that others have decided."""
        return bool(self._record.chosen) and arm.folder not in self._record.arms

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
        val_bytes = sum(each.text.size for each in self._held_out.values())
        cost = planning.estimate(new, val_bytes, workers, threads)
        lines = [
            *planning.describe_arms([each.arm for each in shown], [each.plan for each in shown]),
            *planning.describe_held_out(self._held_out),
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
        return without_leaks(self._held_out, searched, self._record, self._machines.runner)

    def train(self, runs: Sequence[StudyRun], held_out: dict[str, HeldOut]) -> None:
        """Train and score each run that lacks a score on some set."""
        self._save_record()
        workers, threads = self._machines.share(len(runs), [run.plan for run in runs])
        keys, study = {own.key for own in held_out.values()}, self._record.folder.resolve()
        left = [run for run in runs if keys - stored_scores(run.folder).keys()]
        self._machines.grow_to(min(workers, len(left)))
        files = {name: write_set(own.text, study) for name, own in held_out.items() if not own.task}
        tasks = {own.key: own.task for own in held_out.values() if own.task}
        calls = []
        for arm, plan, folder in left:
            arm = _with(arm, val_set=files, threads=arm.settings.threads or threads)
            calls.append((arm, plan, tasks, study, folder.resolve()))
        with self._progress.showing({run.folder: run.plan.tokens for run in left}):
            done = self._machines.runner.map(train_and_score, calls)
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
            sets={name: _counts(own) for name, own in held_out.items()},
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
        self._progress.update()


def scores_of(run: StudyRun, held_out: dict[str, HeldOut]) -> dict[str, float]:
    stored = stored_scores(run.folder)
    return {name: stored[own.key] for name, own in held_out.items()}


def _with(arm: Arm, **settings: Any) -> Arm:
    return replace(arm, settings=arm.settings.replaced(**settings))


def _counts(own: HeldOut) -> dict[str, int]:
    counts = {f"{own.unit}s": len(own.text.texts), "left_out": own.left_out}
    return counts if own.task else counts | {"shortened": own.shortened, "bytes": own.text.size}


def _training(plan: ArmPlan) -> dict[str, Any]:
    return {"tokens": plan.tokens, "epochs": {each.name: each.epochs for each in plan.sources}}


def _curve(run: StudyRun, held_out: HeldOut) -> list[dict[str, float]]:
    """Return the scores that a run logged on this very text, and then its final one."""
    checksum, points = held_out.key, {}
    for entry in MetricsLog(run.folder).read():
        for name, text in entry.get("val_set_text", {}).items():
            if text == checksum:
                points[entry["tokens"]] = entry["val_set_bpb"][name]
    points[run.plan.tokens] = stored_scores(run.folder)[checksum]
    return [{"tokens": tokens, "score": score} for tokens, score in points.items()]
