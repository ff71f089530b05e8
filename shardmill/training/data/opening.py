"""Opening the data of a run, and choosing its weights where none were given."""

from typing import Any

from shardmill.errors import ShardmillError, named
from shardmill.loader.schedule import as_shares
from shardmill.training.config.mix_history import Mix
from shardmill.training.config.options import Settings
from shardmill.training.data.corpus import Corpus
from shardmill.training.data.shard_corpus import ShardCorpus
from shardmill.training.data.text_corpus import TextCorpus


def open_corpus(settings: Settings) -> Corpus:
    if not settings.shards and not settings.text:
        raise ShardmillError(
            f"there is nothing to train on: give {named('shards')} or {named('text')}"
        )
    return ShardCorpus(settings) if settings.shards else TextCorpus(settings)


def choose_weights(corpus: Corpus, state: dict[str, Any]) -> None:
    """Give sources with no weight a share by their size, so that each is repeated as often.

    `state` is that of the checkpoint to resume from, whose weights hold for the same sources.
    """
    if not corpus.lacks_weights:
        return
    if not state:
        corpus.refuse_held_out_sources()
    elif stored := _stored_weights(corpus, state):
        corpus.weights = stored
        return
    sizes = zip(corpus.sizes, corpus.weights, strict=True)
    corpus.weights = list(as_shares([size if weight else 0 for size, weight in sizes]))


def _stored_weights(corpus: Corpus, state: dict[str, Any]) -> list[float] | None:
    """Return the run's weights if it has the same sources, with the same ones at rest."""
    saved, moved = Mix.saved(state)[0], corpus.moved_keys(state["loader"])
    keys = [moved.get(key, key) for key in saved.keys]
    weights = list(saved._replace(keys=keys).of(corpus.keys).weights)
    rests_the_same = list(map(bool, weights)) == list(map(bool, corpus.weights))
    return weights if len(keys) == len(weights) and rests_the_same else None
