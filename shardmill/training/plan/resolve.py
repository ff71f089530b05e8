"""Resolves a run once: from the settings that were given to a frozen `RunConfig`."""

from collections.abc import Iterable
from typing import Any

from shardmill.errors import SettingError, named
from shardmill.model.config import GPTConfig
from shardmill.training.checkpoint.files import Checkpoint
from shardmill.training.checkpoint.state import Rules
from shardmill.training.config.options import SETTINGS, SHAPE, Settings
from shardmill.training.config.run_config import RunConfig
from shardmill.training.config.sections import (
    FROM_PYTHON,
    DataConfig,
    LengthConfig,
    OrderConfig,
    SourcesConfig,
    StorageConfig,
    TextConfig,
)
from shardmill.training.data.corpus import Corpus
from shardmill.training.distributed import Ranks
from shardmill.training.extras.curriculum import make_curriculum
from shardmill.training.plan.learning import choose_learning
from shardmill.training.plan.length import RunLength
from shardmill.training.plan.machine import choose_machine
from shardmill.training.plan.mix import choose_mix, choose_weights
from shardmill.training.plan.model import choose_model
from shardmill.training.plan.output import choose_evals, choose_output
from shardmill.training.plan.resume import Given, changed_settings, without_outgrown_defaults
from shardmill.training.plan.start import Start


def resolve(
    given: Given, saved: Checkpoint | None, data: Corpus, machine: Ranks, start: Start
) -> RunConfig:
    """Choose all that was not given. Each choice depends only on those above it."""
    settings, state = given.settings, saved.state if saved else None

    # The model and its rows. With those, the data can be measured.
    model, shape, rows, costs = choose_model(settings, start, data, machine.device)
    data.set_rows(rows, state.rules if state else Rules())
    data.require_targets()
    data.measure_rows()
    weights = choose_weights(data, state)

    # The batch and the length.
    sizing = RunLength(
        given=settings, seq_len=rows.seq_len, costs=costs, ranks=machine, data=data, weights=weights
    )
    order = settings.section(OrderConfig)
    length, length_reason = _choose_length(sizing, order, saved)
    if saved:
        settings = without_outgrown_defaults(given, length.steps, saved)
    tokens_per_step = length.batch_size * rows.seq_len
    steps_done, tokens_done = (state.step, state.tokens) if state else (0, 0)
    run_tokens = max(tokens_done + (length.steps - steps_done) * tokens_per_step, tokens_per_step)
    mix = choose_mix(settings, data, weights, run_tokens, state)

    # The learning rate and its schedule.
    optimizer, schedule = choose_learning(
        settings,
        preset=model.model,
        width=costs.width,
        tokens_per_step=tokens_per_step,
        steps=length.steps,
        # transformers notes on a model where its weights came from.
        is_pretrained=bool(model.init or getattr(start.module, "name_or_path", None)),
    )

    # How it runs on this machine, and what it reports.
    hardware, memory = choose_machine(
        settings,
        start,
        costs,
        machine,
        optimizer=optimizer.optimizer if optimizer else FROM_PYTHON,
        batch_size=length.batch_size,
        seq_len=rows.seq_len,
    )
    output = choose_output(settings, length.steps, tokens_per_step, sources=sum(data.is_used))
    evals = choose_evals(settings, output.val_every, has_tokenizer=data.tokenizer is not None)

    sections: dict[str, Any] = {
        "sources": SourcesConfig(
            shards=mix.given.sources if settings.shards else None,
            text=mix.given.sources if settings.text else None,
            mix_schedule=mix.given.schedule.changes or None,
        ),
        "data": settings.section(DataConfig),
        "rows": rows,
        "text": settings.section(TextConfig),
        "model": model,
        "length": length,
        "optimizer": optimizer,
        "schedule": schedule,
        "order": order,
        "machine": hardware,
        "storage": settings.section(StorageConfig),
        "output": output,
        "evals": evals,
    }
    return RunConfig(
        **sections,
        shape=shape,
        mix=mix,
        costs=costs,
        memory=memory,
        run_tokens=run_tokens,
        length_reason=length_reason,
        settings=_flattened(settings, sections.values(), shape if start.module is None else None),
    )


def _choose_length(
    sizing: RunLength, order: OrderConfig, saved: Checkpoint | None
) -> tuple[LengthConfig, str | None]:
    """Also return the reason for the length, if none was given."""
    given, batch_size = sizing.given, sizing.batch_size()
    if order.curriculum == "none":
        steps, reason = sizing.steps(batch_size, saved.state if saved else None)
        return LengthConfig(steps=steps, tokens=None, epochs=None, batch_size=batch_size), reason

    # A curriculum's phases set the length, and a given length is only a limit on them.
    tokens = given.tokens or (given.epochs or 0) * sizing.data.sizes[0]
    limit = int(tokens / (batch_size * sizing.seq_len)) if tokens else given.steps
    curriculum = make_curriculum(order, sizing.data, batch_size, limit)
    assert curriculum is not None
    fixed = {"steps": curriculum.steps, "batch_size": batch_size}
    if saved and (changes := changed_settings(saved.state.settings, fixed)):
        saved.refuse("; ".join(changes))
    return LengthConfig(**fixed, tokens=None, epochs=None), None


def _flattened(given: Settings, sections: Iterable[Any], shape: GPTConfig | None) -> Settings:
    """Return the settings for the run to store: those that were given, and those that were chosen.

    Refuse a given setting that would have no effect, such as --cooldown with another schedule.
    """
    values = {name: getattr(shape, name) for name in SHAPE} if shape else {}
    values |= given.values()
    for section in filter(None, sections):
        values |= {n: value for n, value in vars(section).items() if SETTINGS[n].always_stored}
    for name in list(values):
        match SETTINGS[name].needs:
            case (other, *allowed) if values.get(other) not in allowed:
                if getattr(given, name) is not None:
                    needed = f"{named(other)} {' or '.join(allowed)}"
                    raise SettingError(f"{named(name)} needs {needed}: add or drop one", name)
                del values[name]
    return Settings(**values)
