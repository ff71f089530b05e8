"""Puts the trainer and its callbacks together, and runs the loop."""

from contextlib import ExitStack, closing
from dataclasses import replace

from shardmill.console import say
from shardmill.storage.lock import LockLost
from shardmill.training.callbacks.logging import Logger
from shardmill.training.callbacks.plot import Draw, LossPlot
from shardmill.training.callbacks.step import Callback, Evaluation, Step
from shardmill.training.callbacks.tasks import Samples, TaskScores
from shardmill.training.callbacks.trackers import Trackers
from shardmill.training.callbacks.user import UserCallbacks
from shardmill.training.callbacks.val_sets import ValSetScores
from shardmill.training.callbacks.validation import Validation
from shardmill.training.callbacks.when_to_save import SaveCheck, Saver
from shardmill.training.checkpoint.logs import MetricsLog
from shardmill.training.checkpoint.run_folder import RunFolder, check_no_links, locked_run
from shardmill.training.checkpoint.state import CheckpointState
from shardmill.training.checkpoint.writing import CheckpointWriter
from shardmill.training.config.options import TrainOptions
from shardmill.training.config.setting import FROM_PYTHON
from shardmill.training.distributed import Ranks
from shardmill.training.loop import take_steps
from shardmill.training.memory import within_memory
from shardmill.training.plan.setup import RunSetup, make_record
from shardmill.training.signals import Signals
from shardmill.training.trainer import Trainer


def fit(run: RunSetup, options: TrainOptions, ranks: Ranks, draw_losses: Draw) -> None:
    """Train to the last step, or until asked to stop.

    After a signal it saves, and then ends as that signal would have ended it.
    """
    config, signals = run.config, Signals(ranks)
    with ExitStack() as stack:
        folder, logger, trainer = _build(run, options, ranks, stack)
        evaluations = _evaluations(run, trainer, signals)
        if trainer.step < config.length.steps:
            trainer.find_micro_batch_and_compile()

        # All that could refuse the run has been tried, so it may now write to its folder.
        state, trackers = _begin(run, folder, trainer.with_progress(run.state), stack)
        plot = stack.enter_context(closing(LossPlot(folder, draw_losses)))
        if ranks.is_main:
            stack.enter_context(logger.progress_bar(trainer.step))
        # Signals are held back until the last write has ended, since torchrun sends SIGTERM to
        # all ranks when one fails.
        stack.enter_context(signals.deferred())
        writer = stack.enter_context(_writer(run, folder, ranks))
        stack.enter_context(run.shard_check.in_background())
        saver = Saver(config, state, writer, folder, logger, run.shard_check, signals.on_this_rank)

        callbacks: list[Callback] = [
            SaveCheck(writer),
            *evaluations,
            logger,
            trackers,
            UserCallbacks(options.callbacks, ranks),
            saver,
            plot,
        ]

        def fault() -> str | None:
            return _lost_lock(folder) or trainer.read_fault or run.shard_check.fault

        before = _evaluate_before_training(run, trainer, evaluations)
        logger.log_before_training(before, counts_bytes=state.text_bytes is not None)
        trackers.after_step(trainer, before)
        is_finished = not before.is_stopping and take_steps(
            trainer, callbacks, signals.on_this_rank, saver.is_overdue, fault
        )

        if is_finished:
            logger.print_summary(trainer.step, trainer.tokens)
            return
        if ranks.is_main:
            where = f"and saved at step {trainer.step:,}" if trainer.step else "before step 1"
            say(f"stopped {where}: run it again to carry on")
        signals.raise_if_received()


def _build(
    run: RunSetup, options: TrainOptions, ranks: Ranks, stack: ExitStack
) -> tuple[RunFolder | None, Logger, Trainer]:
    """Lock the folder (on the first rank), start the logger's clock, and build the trainer."""
    config, trainer = run.config, None
    stack.enter_context(
        within_memory(
            config.memory,
            ranks.device,
            can_shard=config.model.model != FROM_PYTHON,
            passes=lambda: trainer.passes if trainer else config.memory.guess,
        )
    )
    stack.enter_context(ranks.device.fast_matmuls())
    check_no_links(run.folder)
    folder = stack.enter_context(locked_run(run.folder)) if ranks.is_main else None
    logger = Logger(config, run.state, folder, run.tasks, ranks)
    trainer = Trainer(
        config,
        run.corpus,
        run.start,
        ranks=ranks,
        folder=run.folder,
        own_optimizer=options.own_optimizer,
        cleanup=stack,
    )
    return folder, logger, trainer


def _evaluations(run: RunSetup, trainer: Trainer, signals: Signals) -> list[Evaluation]:
    """Return the validation, and then the held-out sets, tasks and samples if the run has any."""
    config, tokenizer, must_stop = run.config, run.corpus.tokenizer, signals.on_any_rank
    evaluations: list[Evaluation] = [
        Validation(config, run.corpus, run.val_copies, run.state.legacy, must_stop, trainer.is_main)
    ]
    if run.val_sets:
        evaluations.append(ValSetScores(run.val_sets, run.val_set_every, must_stop))
    if tokenizer and config.evals.eval_every:
        evaluations.append(TaskScores(trainer, run.tasks, tokenizer, run.state, must_stop))
    if tokenizer and config.evals.sample_every:
        evaluations.append(Samples(trainer, tokenizer, run.state, must_stop))
    return evaluations


def _begin(
    run: RunSetup, folder: RunFolder | None, state: CheckpointState, stack: ExitStack
) -> tuple[CheckpointState, Trackers]:
    """Open the trackers and write the folder's first files. Return `state` with its record."""
    history = []
    if folder:
        state = replace(state, record=make_record(run.corpus, state.init_checksum))
        history = MetricsLog(run.logs_from).read(until=state.step) if state.step else []
    trackers = Trackers(run.config.output, folder, state, history, stack)
    if folder:
        folder.begin(state, run.corpus.tokenizer, run.logs_from, history)
    return state, trackers


def _writer(run: RunSetup, folder: RunFolder | None, ranks: Ranks) -> CheckpointWriter:
    return CheckpointWriter(
        folder=run.folder,
        keep=run.config.output.keep_checkpoints,
        ranks=ranks,
        has_room_for_a_copy=run.config.memory.has_room_for_a_copy,
        check_lock=folder.check_lock if folder else lambda: None,
    )


def _evaluate_before_training(
    run: RunSetup, trainer: Trainer, evaluations: list[Evaluation]
) -> Step:
    """Make up for evaluations that a signal cut short, or validate a fine-tune's first weights."""
    step = Step(number=trainer.step, is_last=trainer.step == run.config.length.steps)
    validation, wanted = evaluations[0], []
    if run.state.owes_validation:
        wanted = [each for each in evaluations if step.is_due(each.every)] or [validation]
    elif run.config.model.init and trainer.step == 0:  # so that the log shows what it changed
        wanted = [each for each in evaluations if isinstance(each, Validation | ValSetScores)]
    for evaluation in wanted:
        evaluation.add_scores(trainer, step)
    return step


def _lost_lock(folder: RunFolder | None) -> str | None:
    try:
        if folder:
            folder.check_lock()
    except LockLost as error:
        return str(error)
    return None
