"""The plan that a run prints before it trains."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

import torch

from shardmill.console import byte_size, describe_epochs, plural, short
from shardmill.errors import named
from shardmill.loader.schedule import MixSchedule, as_shares
from shardmill.model.sampled_softmax import STRIDE
from shardmill.training.checkpoint.reading import Checkpoint, before_cooldown
from shardmill.training.config.mix import MixHistory
from shardmill.training.config.run_config import RunConfig
from shardmill.training.data.corpus import Corpus
from shardmill.training.distributed import Ranks
from shardmill.training.extras.curriculum import make_curriculum
from shardmill.training.optim.schedule import learning_rate
from shardmill.training.plan.resume import CHOSEN_BY_RUN_LENGTH
from shardmill.training.plan.setup import RunSetup


def describe(run: RunSetup, ranks: Ranks) -> str:
    config, checkpoint = run.config, run.start.checkpoint
    lines = [run.start.note, *run.corpus.notes, *_dropped_sources(config.mix)]
    at_step = f"which is at step {checkpoint.state.step:,}" if checkpoint else None
    lines.append(plan_line("run", str(run.folder), at_step))
    lines += _data(config, run.corpus)
    lines += [
        plan_line("mix", text) for text in _changes(config.mix.whole.schedule, config.run_tokens)
    ]
    if run.val_copies:
        lines += [plan_line("val", text) for text in run.val_copies.describe()]
    for name, val_set in run.val_sets.items():
        when = _when(run, run.val_set_every, "evaluate", [])
        lines.append(plan_line("val set", f"{name}: {val_set.description}", when))
    lines.append(plan_line("model", describe_model(config, run.state.module)))
    lines += _learning(config, run.corpus)
    if every := config.evals.eval_every:
        lines.append(plan_line("tasks", _when(run, every, "evaluate", list(run.tasks))))
    if every := config.evals.sample_every:
        lines.append(plan_line("samples", _when(run, every, "generate", [])))
    lines.append(_device(config, ranks))
    if checkpoint:
        lines += _new_length(run, checkpoint)
    return "\n".join(filter(None, lines))


def plan_line(label: str, *facts: str | None) -> str:
    """Return one line of a plan: its label, and then the facts that are not None."""
    return f"{label:<10}{', '.join(filter(None, facts))}"


def _dropped_sources(mix: MixHistory) -> Iterator[str]:
    keys, locations, schedule = mix.whole
    for key, location, share in zip(keys, locations, schedule.shares_at(0), strict=True):
        if share and key not in mix.latest.keys:
            yield f"val_loss no longer counts {location}: to keep it in, give it weight 0"


def shares_and_epochs(config: RunConfig, corpus: Corpus) -> list[tuple[float, float]]:
    """Return each source's share of the whole run, and how many passes the run makes over it."""
    total, whole = config.run_tokens, config.mix.whole
    by_key = dict(zip(whole.keys, whole.schedule.tokens_until(total), strict=True))
    drawn = [by_key[key] for key in corpus.keys]
    # Padding takes up part of the run's tokens, so the run holds fewer of each source's own.
    padding = sum(
        own / total * (1 / fill - 1) for own, fill in zip(drawn, corpus.fill, strict=True)
    )
    sizes = zip(drawn, corpus.sizes, strict=True)
    return [(own / total, own / (1 + padding) / size) for own, size in sizes]


def _data(config: RunConfig, corpus: Corpus) -> Iterator[str]:
    about, drawn = "" if corpus.has_exact_sizes else "about ", shares_and_epochs(config, corpus)
    for name, size, (share, epochs) in zip(corpus.names, corpus.sizes, drawn, strict=True):
        of_mix = f"{share:.1%} of the mix, " if len(drawn) > 1 else ""
        yield plan_line(
            "data", f"{name}: {of_mix}{about}{short(size)} tokens", describe_epochs(epochs)
        )
    for number, cropped in corpus.cropped.items():
        yield plan_line("cut", f"{corpus.names[number]}: {cropped.describe(config.rows.seq_len)}")


def _changes(schedule: MixSchedule, run_tokens: int) -> Iterator[str]:
    def shares(weights: tuple[float, ...]) -> str:
        return " / ".join(f"{100 * share:.3g}%" for share in as_shares(weights))

    if not schedule.changes:
        return
    yield f"{shares(schedule.weights)} at first"
    ends = [min(change.start, run_tokens) for change in schedule.changes[1:]] + [run_tokens]
    for (start, stop, weights), end in zip(schedule.changes, ends, strict=True):
        if stop > start:
            text = f"linearly to {shares(weights)} from {short(start)} to {short(stop)} tokens"
        else:
            text = f"{shares(weights)} from {short(start)} tokens on"
        if start >= run_tokens:
            text += ", which is past the end"
        elif stop > end:
            text += f", cut short at {short(end)}"
        yield text


def describe_model(config: RunConfig, module: str | None) -> str:
    """Name the model and give its size. `module` is its class's name, unless it is our GPT."""
    init, shape, costs = config.model.init, config.shape, config.costs
    name = f"{init}, as {module}" if init and module else module or init or config.model.model
    layers = f", {plural(shape.layers, 'layer')} of width {shape.width}" if shape else ""
    return f"{name}: {costs.parameters:,} parameters{layers}, vocabulary {costs.vocab_size:,}"


def _learning(config: RunConfig, corpus: Corpus) -> Iterator[str]:
    steps, batch_size, rows = config.length.steps, config.length.batch_size, config.rows
    layout = f"{rows.packing}, with the document mask" if rows.document_mask else rows.packing
    yield plan_line(
        "steps",
        f"{steps:,} of {batch_size} x {rows.seq_len} ({layout})",
        f"{short(config.run_tokens)} tokens in all",
    )
    if config.length_reason:
        others = f"{named('steps')}, {named('tokens')} or {named('epochs')}"
        yield plan_line("length", f"{config.length_reason}: {others} sets another")
    if curriculum := make_curriculum(config.order, corpus, batch_size, steps):
        pool = curriculum.pool_size
        yield plan_line("order", f"lfr: {steps * batch_size / pool:.1f} passes over {pool:,} rows")
    if config.loss.sampled_softmax:
        yield plan_line(
            "softmax",
            f"sampled: a step's targets and 1 in {STRIDE} other ids. The logged loss is the full "
            f"softmax's, on 1 target in {STRIDE}",
        )
    ours = config.optimizer
    yield plan_line(
        "optimizer",
        f"{ours.optimizer}, lr {ours.lr:g}" if ours else "your own",
        f"{plural(config.schedule.warmup, 'step')} of warm-up",
        f"then {config.schedule.schedule}",
    )


def _when(run: RunSetup, every: int, command: str, names: list[str]) -> str:
    """Say when tasks or samples are taken. For a finished run, `command` takes them."""
    steps = run.config.length.steps
    if run.state.step >= steps and not run.state.owes_validation:
        return f"no step is left to take them at: use `shardmill {command}`"
    when = f"every {plural(every, 'step')}, and at the end" if every < steps else "at the end"
    return ", ".join([*names, when])


def _device(config: RunConfig, ranks: Ranks) -> str:
    device, memory, world_size = ranks.device, config.memory, ranks.world_size
    return plan_line(
        "device",
        device.name,
        device.precision,
        None if device.is_cuda else plural(torch.get_num_threads(), "thread"),
        f"{world_size} ranks with {config.machine.parallel}" if world_size > 1 else None,
        "compiled" if memory.guess.compile else None,
        memory.guess.describe(config.length.batch_size, ranks),
        f"about {byte_size(memory.peak)} of {byte_size(memory.free)} memory",
    )


def _new_length(run: RunSetup, checkpoint: Checkpoint) -> Iterator[str]:
    """Say what another length does to the defaults and to the learning rate."""
    config, before, step = run.config, checkpoint.state.settings, checkpoint.state.step
    steps = config.length.steps
    if steps == before.steps or steps <= step:
        return
    changed = [
        named(name, getattr(config.settings, name))
        for name in CHOSEN_BY_RUN_LENGTH
        if name in run.state.defaults
        and getattr(before, name) not in (None, getattr(config.settings, name))
    ]
    if changed:
        yield f"the defaults for the new length are {' '.join(changed)}"

    last = learning_rate(step, 1, replace(config.schedule, warmup=before.warmup), before.steps)
    following = learning_rate(step + 1, 1, config.schedule, steps)
    if abs(following - last) > 0.01:
        effect = ", so expect the loss to rise" if following > last else ""
        yield (
            f"with the new length, the rate goes from {last:.1%} of its peak at step {step:,} "
            f"to {following:.1%} at the next{effect}"
        )
    kept = before_cooldown(run.folder) if following > last else None
    if kept and kept.resolve() != checkpoint.path:
        words = ["--resume-from", kept, "--steps", steps, "--out", f"{run.folder}-{steps}"]
        command = f"shardmill train {shlex.join(map(str, words))}"
        yield f"to go on from before the cooldown instead:\n  {command}"
