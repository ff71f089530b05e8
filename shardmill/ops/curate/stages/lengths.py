"""Remove documents that are too short or too long."""

import math
from dataclasses import dataclass

from shardmill.errors import SettingError, named
from shardmill.ops.curate.stages.rule import Documents, Removals, Rule
from shardmill.options import Options, option


@dataclass(frozen=True)
class LengthOptions(Options):
    min_doc_tokens: int | None = option(
        None, "remove documents with fewer tokens, counting the delimiter", group="removing"
    )
    max_doc_tokens: int | None = option(None, "remove documents with more tokens", group="removing")

    def check_conflicts(self) -> None:
        if (self.min_doc_tokens or 0) > (self.max_doc_tokens or math.inf):
            problem = f"{named('min_doc_tokens')} is above {named('max_doc_tokens')}"
            raise SettingError(f"{problem}, so nothing would be kept", "min_doc_tokens")


class Lengths(Rule):
    options: LengthOptions
    reasons = ("too short", "too long")
    needs_text = False
    runs_after_edits = True

    def judge(self, documents: Documents) -> Removals:
        return {
            "too short": documents.lengths < (self.options.min_doc_tokens or 0),
            "too long": documents.lengths > (self.options.max_doc_tokens or math.inf),
        }
