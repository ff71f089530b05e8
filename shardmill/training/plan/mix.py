"""Chooses the sources' weights, and what becomes of a mix when its sources are given again."""

import os
from collections.abc import Iterable, Mapping

from shardmill.console import say_once
from shardmill.errors import SettingError, named
from shardmill.loader.schedule import Entry, MixSchedule, as_shares, check_entries, make_schedule
from shardmill.training.checkpoint.state import CheckpointState
from shardmill.training.config.mix import Mix, MixHistory, numbered
from shardmill.training.config.options import Settings
from shardmill.training.data.corpus import Corpus
from shardmill.urls import without_secrets


def choose_weights(corpus: Corpus, saved: CheckpointState | None) -> list[float]:
    """Give sources with no weight a share by their size, so that each is repeated as often.

    A resumed run keeps its weights, as long as it has the same sources.
    """
    if not corpus.lacks_weights:
        return corpus.known_weights
    if saved is None:
        corpus.refuse_held_out_sources()
    elif weights := _saved_weights(corpus, saved):
        return weights
    sizes = zip(corpus.sizes, corpus.known_weights, strict=True)
    return list(as_shares([size if weight else 0 for size, weight in sizes]))


def _saved_weights(corpus: Corpus, saved: CheckpointState) -> list[float] | None:
    """Return the run's weights if it has the same sources, and the same ones have weight 0."""
    before = saved.mix.latest.with_moved_keys(corpus.moved_keys(saved))
    weights = list(before.schedule_of(corpus.keys).weights)
    has_same_zeros = list(map(bool, weights)) == list(map(bool, corpus.known_weights))
    return weights if len(before.keys) == len(weights) and has_same_zeros else None


def choose_mix(
    known: Settings,
    corpus: Corpus,
    weights: list[float],
    run_tokens: int,
    saved: CheckpointState | None,
) -> MixHistory:
    schedule = make_schedule(weights, known.mix_schedule or (), run_tokens)
    mix = Mix(corpus.keys, corpus.locations, schedule)
    if saved is None:
        return MixHistory(mix, mix)
    moved, before = corpus.moved_keys(saved), saved.mix
    earlier, past = before.latest.with_moved_keys(moved), before.whole.with_moved_keys(moved)
    _refuse_reordering(mix, earlier)
    return MixHistory(mix, _continued(past, earlier, mix, saved.tokens))


def _refuse_reordering(mix: Mix, earlier: Mix) -> None:
    """Refuse the same schedule for sources in another order: its weights would change places."""
    kept = [key for key in mix.keys if key in earlier.keys]
    is_reordered = kept != [key for key in earlier.keys if key in kept]
    is_same_schedule = mix.schedule.changes == earlier.schedule.changes
    would_differ = mix.schedule_of(kept).changes != earlier.schedule_of(kept).changes
    if is_reordered and is_same_schedule and would_differ:
        raise SettingError(
            f"the sources are in another order, so the weights of {named('mix_schedule')} "
            "would go to the wrong ones: give them in their earlier order",
            "mix_schedule",
        )


def _continued(past: Mix, earlier: Mix, mix: Mix, now: int) -> Mix:
    """Return the whole mix of a run that drew `past` for `now` tokens, and is now given `mix`.

    `earlier` is what its last start was given.
    """
    keys = list(mix.keys)
    for number, key in enumerate(past.keys):  # a source that has been dropped keeps its place
        if key not in keys:
            keys.insert(keys.index(past.keys[number - 1]) + 1 if number else 0, key)
    locations = dict(zip(past.keys + mix.keys, past.locations + mix.locations, strict=True))

    new, old = mix.schedule_of(keys), past.schedule_of(keys)
    starts_alike = new.shares_at(0) == old.shares_at(0)
    if starts_alike and new.before(now).changes == old.before(now).changes:
        schedule = new  # it would have drawn the same rows so far
    elif new == earlier.schedule_of(keys):
        schedule = old  # nothing has changed since the last start
    else:
        schedule = MixSchedule(old.weights, old.before(now).changes + new.changes_from(now))
    return Mix(keys, [locations[key] for key in keys], schedule)


def inherit_schedule(typed: Settings, base: Settings, where: object) -> Settings:
    """Decide whether sources that are given again keep the schedule of `base`, a run or a file.

    They keep it if their shares are the same, even in another order. Other weights replace it.
    """
    if typed.mix_schedule is not None or not (base.mix_schedule and typed.sources and base.sources):
        return typed
    if not is_same_mix(typed, base):
        say_once(f"the new weights replace the {named('mix_schedule')} of {where}")
        return typed.replaced(mix_schedule=())
    new, old = _shares(typed), _shares(base)
    check_entries(base.mix_schedule, len(old))
    entries = []
    for start, stop, weights, _ in base.mix_schedule:
        weights = tuple(_reordered(weights, old, new))
        text = f"{start}..{stop}:{','.join(map(repr, weights))}"
        entries.append(Entry(start, stop, weights, text))
    return typed.replaced(mix_schedule=entries)


def is_same_mix(typed: Settings, base: Settings) -> bool:
    """Return whether the given sources have their shares in `base`, or have no weights."""
    new, old = _shares(typed), _shares(base)
    has_weights = any(source.weight is not None for source in typed.sources)
    if len(new) == len(old) and not has_weights and all(old.values()):
        return True
    return len(new) >= len(old) and _reordered(old.values(), old, new) == list(new.values())


def _reordered(
    weights: Iterable[float], old: Mapping[str, float], new: Mapping[str, float]
) -> list[float]:
    """Return the old sources' weights in the order of the new ones."""
    names = list(old if old.keys() <= new.keys() else new)  # sources that moved go by position
    by_name = dict(zip(names, weights, strict=False))
    return [by_name.get(name, 0.0) for name in new]


def _shares(settings: Settings) -> dict[str, float]:
    """Return each source's share, by its real path."""
    paths = [
        os.path.realpath(at) if os.path.exists(at) else without_secrets(at)
        for at, _ in settings.sources
    ]
    shares = as_shares([1.0 if weight is None else weight for _, weight in settings.sources])
    return {name: round(share, 12) for name, share in zip(numbered(paths), shares, strict=True)}
