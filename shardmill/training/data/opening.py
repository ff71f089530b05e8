"""Opens the data of a run."""

from shardmill.errors import SettingError, ShardmillError, named
from shardmill.training.config.options import TEXT_SETTINGS, Settings
from shardmill.training.data.corpus import Corpus
from shardmill.training.data.shard_corpus import ShardCorpus
from shardmill.training.data.text_corpus import TextCorpus


def open_corpus(settings: Settings) -> Corpus:
    if settings.text:
        if settings.curriculum == "lfr" or settings.epochs:
            raise ShardmillError(
                f"{named('curriculum')} and {named('epochs')} need shards: run `shardmill prep`"
            )
        return TextCorpus(settings)
    if not settings.shards:
        raise ShardmillError(
            f"there is nothing to train on: give {named('shards')} or {named('text')}"
        )
    for name in TEXT_SETTINGS:
        reads_a_val_set = settings.val_set is not None and name != "chat"
        if getattr(settings, name) and not reads_a_val_set:
            raise ShardmillError(
                f"{named(name)} is for {named('text')}. For shards, give it to `shardmill prep`"
            )
    if settings.cache_size and not settings.cache_dir:
        raise SettingError(
            f"{named('cache_size')} needs {named('cache_dir')}: add or drop one", "cache_size"
        )
    return ShardCorpus(settings)
