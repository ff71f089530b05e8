"""Resolves a run once: from the settings that are known to a frozen `RunConfig`."""

from typing import Any

from shardmill.errors import SettingError, named
from shardmill.model.config import GPTConfig
from shardmill.training.checkpoint.reading import Checkpoint
from shardmill.training.checkpoint.state import Legacy
from shardmill.training.config.options import Known, Settings
from shardmill.training.config.run_config import RunConfig
from shardmill.training.config.sections import (
    SETTINGS,
    SHAPE,
    DataConfig,
    LengthConfig,
    OrderConfig,
    SourcesConfig,
    StorageConfig,
    TextConfig,
)
from shardmill.training.config.setting import FROM_PYTHON
from shardmill.training.data.corpus import Corpus
from shardmill.training.distributed import Ranks
from shardmill.training.extras.curriculum import make_curriculum
from shardmill.training.plan.learning import choose_learning, choose_loss
from shardmill.training.plan.length import RunLength
from shardmill.training.plan.machine import choose_machine
from shardmill.training.plan.mix import choose_mix, choose_weights
from shardmill.training.plan.model import choose_model
from shardmill.training.plan.output import choose_evals, choose_output
from shardmill.training.plan.resume import changed_settings, without_outgrown_defaults
from shardmill.training.plan.start import StartingModel


def resolve(
    given: Known, saved: Checkpoint | None, data: Corpus, machine: Ranks, start: StartingModel
) -> RunConfig:
    """Choose all that is not yet known. Each choice depends only on those above it."""
    # From here on, "data" and "machine" mean only the sections of those names.
    known, corpus, ranks = given.settings, data, machine
    state = saved.state if saved else None

    # The model and its rows. With those, the data can be measured.
    model, shape, rows, costs = choose_model(known, start, corpus, ranks.device)
    corpus.set_rows(rows, state.legacy if state else Legacy())
    corpus.require_targets()
    corpus.measure_rows()
    weights = choose_weights(corpus, state)

    # The loss. transformers notes on a pretrained model where its weights came from.
    is_pretrained = bool(model.init or getattr(start.module, "name_or_path", None))
    loss = choose_loss(
        known,
        preset=model.model,
        costs=costs,
        is_cuda=ranks.device.is_cuda,
        is_pretrained=is_pretrained,
    )

    # The batch and the length.
    sizing = RunLength(
        known=known,
        seq_len=rows.seq_len,
        costs=costs,
        loss=loss,
        ranks=ranks,
        corpus=corpus,
        weights=weights,
    )
    order = known.section(OrderConfig)
    length, length_reason = _choose_length(sizing, order, saved)
    if saved:
        known = without_outgrown_defaults(given, length.steps, saved)
    tokens_per_step = length.batch_size * rows.seq_len
    steps_done, tokens_done = (state.step, state.tokens) if state else (0, 0)
    run_tokens = max(tokens_done + (length.steps - steps_done) * tokens_per_step, tokens_per_step)
    mix = choose_mix(known, corpus, weights, run_tokens, state)

    # The learning rate and its schedule.
    optimizer, schedule = choose_learning(
        known,
        preset=model.model,
        width=costs.width,
        tokens_per_step=tokens_per_step,
        steps=length.steps,
        is_pretrained=is_pretrained,
    )

    # How it runs on this machine, and what it reports.
    machine_config, memory = choose_machine(
        known,
        start,
        costs,
        ranks,
        optimizer=optimizer.optimizer if optimizer else FROM_PYTHON,
        batch_size=length.batch_size,
        seq_len=rows.seq_len,
    )
    output = choose_output(known, length.steps, tokens_per_step, sources=sum(corpus.is_used))
    evals = choose_evals(known, output.val_every, has_tokenizer=corpus.tokenizer is not None)

    sections: dict[str, Any] = {
        "sources": SourcesConfig(
            shards=mix.latest.sources if known.shards else None,
            text=mix.latest.sources if known.text else None,
            mix_schedule=mix.latest.schedule.changes or None,
        ),
        "data": known.section(DataConfig),
        "rows": rows,
        "text": known.section(TextConfig),
        "model": model,
        "length": length,
        "loss": loss,
        "optimizer": optimizer,
        "schedule": schedule,
        "order": order,
        "machine": machine_config,
        "storage": known.section(StorageConfig),
        "output": output,
        "evals": evals,
    }
    stored = _to_store(known, sections, shape if start.module is None else None)
    _refuse_without_effect(known, stored)
    return RunConfig(
        **sections,
        shape=shape,
        mix=mix,
        costs=costs,
        memory=memory,
        run_tokens=run_tokens,
        length_reason=length_reason,
        settings=stored,
    )


def _choose_length(
    sizing: RunLength, order: OrderConfig, saved: Checkpoint | None
) -> tuple[LengthConfig, str | None]:
    """Also return the reason for the length, if none was given."""
    known, batch_size = sizing.known, sizing.batch_size()
    if order.curriculum == "none":
        steps, reason = sizing.steps(batch_size, saved.state if saved else None)
        return LengthConfig(steps=steps, batch_size=batch_size), reason

    # A curriculum's phases set the length, and a given length is only a limit on them.
    tokens = known.tokens or (known.epochs or 0) * sizing.corpus.sizes[0]
    limit = int(tokens / (batch_size * sizing.seq_len)) if tokens else known.steps
    curriculum = make_curriculum(order, sizing.corpus, batch_size, limit)
    assert curriculum is not None
    fixed = {"steps": curriculum.steps, "batch_size": batch_size}
    if saved and (changes := changed_settings(saved.state.settings, fixed)):
        saved.refuse("; ".join(changes))
    return LengthConfig(**fixed), None


def _refuse_without_effect(known: Settings, stored: Settings) -> None:
    """Refuse a setting that would do nothing, such as --cooldown with another schedule."""
    for name in known.values():
        for other, allowed in SETTINGS[name].only_if.items():
            if getattr(stored, other) not in allowed:
                needed = f"{named(other)} {' or '.join(allowed)}"
                raise SettingError(f"{named(name)} needs {needed}: add or drop one", name)


def _to_store(known: Settings, sections: dict[str, Any], shape: GPTConfig | None) -> Settings:
    """Return the settings for the run's files: those that were known, and those chosen since."""
    values = {name: getattr(shape, name) for name in SHAPE} if shape else {}
    values |= known.values()
    # These two replace what was typed: every source now has a weight, and the length is in steps.
    values |= vars(sections["sources"]) | vars(sections["length"])
    for section in filter(None, sections.values()):
        values |= {n: value for n, value in vars(section).items() if SETTINGS[n].always_stored}

    def has_effect(name: str) -> bool:
        only_if = SETTINGS[name].only_if
        return all(values.get(other) in allowed for other, allowed in only_if.items())

    return Settings(**{name: value for name, value in values.items() if has_effect(name)})
