"""The table of rules, in the order in which they run. `--help` imports it, so it has no NumPy.

The sources are Rae et al. 2021 (Gopher; section A.1.1 and table A1), Raffel et al. 2020 (C4;
section 2.2) and Penedo et al. 2024 (FineWeb; sections 3.5 and 3.6).
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

REPETITION, QUALITY, C4, FINEWEB = GROUPS = "gopher-repetition", "gopher-quality", "c4", "fineweb"
EDITS = ""  # in place of a reason: the rule cuts what breaks it out of a page, and keeps the rest

Limits = Mapping[str, float]  # by name, for the rules that are on


class WebRule(NamedTuple):
    group: str
    name: str  # it begins with the direction, min_ or max_. A value at the limit passes.
    limit: float  # a whole number, or a fraction that cannot be set above 1
    reason: str  # it reads on from "removed 19"

    def is_broken(self, values: Any, limits: Limits) -> Any:
        """Tell which of these values are past the rule's limit. None is, if the rule is off."""
        limit = limits.get(self.name, float("nan"))
        return values < limit if self.name.startswith("min_") else values > limit


_TABLE = (
    WebRule(REPETITION, "min_characters", 1, "empty"),
    WebRule(REPETITION, "max_repeated_paragraphs", 0.3, "with many repeated paragraphs"),
    WebRule(REPETITION, "max_repeated_paragraph_text", 0.2, "with long repeated paragraphs"),
    WebRule(REPETITION, "max_repeated_lines", 0.3, "with many repeated lines"),
    WebRule(REPETITION, "max_repeated_line_text", 0.2, "with long repeated lines"),
    WebRule(REPETITION, "max_top_2_gram", 0.2, "overusing one 2-word phrase"),
    WebRule(REPETITION, "max_top_3_gram", 0.18, "overusing one 3-word phrase"),
    WebRule(REPETITION, "max_top_4_gram", 0.16, "overusing one 4-word phrase"),
    WebRule(REPETITION, "max_repeated_5_grams", 0.15, "with repeated 5-word phrases"),
    WebRule(REPETITION, "max_repeated_6_grams", 0.14, "with repeated 6-word phrases"),
    WebRule(REPETITION, "max_repeated_7_grams", 0.13, "with repeated 7-word phrases"),
    WebRule(REPETITION, "max_repeated_8_grams", 0.12, "with repeated 8-word phrases"),
    WebRule(REPETITION, "max_repeated_9_grams", 0.11, "with repeated 9-word phrases"),
    WebRule(REPETITION, "max_repeated_10_grams", 0.1, "with repeated 10-word phrases"),
    WebRule(QUALITY, "min_words", 50, "with too few words"),
    WebRule(QUALITY, "max_words", 100_000, "with too many words"),
    WebRule(QUALITY, "min_mean_word_length", 3, "with very short words"),
    WebRule(QUALITY, "max_mean_word_length", 10, "with very long words"),
    WebRule(QUALITY, "max_hashes", 0.1, "with too many hash signs"),
    WebRule(QUALITY, "max_ellipses", 0.1, "with too many ellipses"),
    WebRule(QUALITY, "max_bullet_lines", 0.9, "with too many bullet lines"),
    WebRule(QUALITY, "max_ellipsis_lines", 0.3, "with too many lines ending in an ellipsis"),
    WebRule(QUALITY, "min_words_with_letter", 0.8, "with too few alphabetic words"),
    WebRule(QUALITY, "min_stop_words", 2, "with too few stop words"),
    WebRule(C4, "max_word_length", 1000, EDITS),
    WebRule(C4, "min_line_words", 3, EDITS),
    WebRule(C4, "max_citations", 0, EDITS),
    WebRule(C4, "max_lorem_ipsum", 0, "with lorem ipsum"),
    WebRule(C4, "max_javascript", 0, EDITS),
    WebRule(C4, "max_curly_brackets", 0, "with curly brackets"),
    WebRule(C4, "max_policy_phrases", 0, EDITS),
    WebRule(C4, "min_sentences", 5, "with too few sentences"),
    WebRule(FINEWEB, "min_lines", 1, "blank"),
    WebRule(FINEWEB, "min_punctuated_lines", 0.12, "with too few punctuated lines"),
    WebRule(FINEWEB, "max_short_lines", 0.67, "with too many short lines"),
    WebRule(FINEWEB, "max_duplicate_line_text", 0.01, "with duplicate lines"),
    WebRule(FINEWEB, "max_line_breaks", 0.3, "with too many line breaks"),
)
RULES = {rule.name: rule for rule in _TABLE}
