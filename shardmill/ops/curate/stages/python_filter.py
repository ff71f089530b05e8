"""Remove the documents that the user's function rejects: `shardmill.curate(..., filter=...)`."""

from shardmill.errors import ShardmillError, named
from shardmill.ops.curate.corpus import Corpus
from shardmill.ops.curate.stages.options import FilterOptions
from shardmill.ops.curate.stages.rule import Documents, Removals, Rule
from shardmill.ops.filter_function import ASKED_TWICE, PortableFunction, rejection


class Filter(Rule):
    reasons = ("filtered",)

    def __init__(self, options: FilterOptions, corpus: Corpus) -> None:
        # The options are not kept, since pickle cannot send a lambda to the workers.
        self.is_on = options.filter is not None
        if options.filter is not None:
            self._function = PortableFunction(options.filter)
            self.settings = {"filter": self._function.setting}

    def judge(self, documents: Documents) -> Removals:
        keep, is_rejected = self._function.call, []
        for index, text in enumerate(documents.texts):
            skip = rejection(keep, text)
            if skip and skip.problem:
                path = documents.block.split.reader.shards.path
                number = documents.rows["number"][index]
                raise ShardmillError(f"{path}, document {number}: {skip.problem}")
            if index < ASKED_TWICE and rejection(keep, text) != skip:
                raise ShardmillError(
                    "filter gave two answers for one text, so the shards would depend on the "
                    f"workers. For a sample use {named('max_tokens')}, and for copies "
                    f"{named('dedup')}"
                )
            is_rejected.append(skip is not None)
        return {"filtered": is_rejected}
