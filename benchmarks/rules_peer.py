"""Runs datatrove's four filters as FineWeb does.

Usage: python rules_peer.py PARQUET_FOLDER OUT    filters a corpus with two workers
       python rules_peer.py PAGES.jsonl           prints each page's verdicts, as lines of JSON
"""

import functools
import json
import sys
from collections.abc import Iterable
from typing import Any

# datatrove's reason for each of our rules that removes pages.
REASONS = {
    "min_characters": "empty",
    "max_repeated_paragraphs": "dup_para_frac",
    "max_repeated_paragraph_text": "dup_para_char_frac",
    "max_repeated_lines": "dup_line_frac",
    "max_repeated_line_text": "dup_line_char_frac",
    **{f"max_top_{n}_gram": f"top_{n}_gram" for n in range(2, 5)},
    **{f"max_repeated_{n}_grams": f"duplicated_{n}_n_grams" for n in range(5, 11)},
    "min_words": "gopher_short_doc",
    "max_words": "gopher_long_doc",
    "min_mean_word_length": "gopher_below_avg_threshold",
    "max_mean_word_length": "gopher_above_avg_threshold",
    "max_hashes": "gopher_too_many_hashes",
    "max_ellipses": "gopher_too_many_ellipsis",
    "max_bullet_lines": "gopher_too_many_bullets",
    "max_ellipsis_lines": "gopher_too_many_end_ellipsis",
    "min_words_with_letter": "gopher_below_alpha_threshold",
    "min_stop_words": "gopher_enough_stop_words",
    "max_lorem_ipsum": "lorem_ipsum",
    "max_curly_brackets": "curly_bracket",
    "min_sentences": "too_few_sentences",
    "min_lines": "empty",
    "min_punctuated_lines": "line_punct_ratio",
    "max_short_lines": "short_line_ratio",
    "max_duplicate_line_text": "char_dup_ratio",
    "max_line_breaks": "list_ratio",
}


@functools.cache
def filters() -> dict[str, Any]:
    """Return the filter for each of our groups."""
    from datatrove.pipeline import filters as theirs

    return {
        "gopher-repetition": theirs.GopherRepetitionFilter(),
        "gopher-quality": theirs.GopherQualityFilter(),
        "c4": theirs.C4QualityFilter(filter_no_terminal_punct=False),
        "fineweb": theirs.FineWebQualityFilter(),
    }


def verdict(text: str, steps: Iterable[Any]) -> tuple[str | None, str | None]:
    """Return the reason why a page is removed and None, or None and its new text."""
    from datatrove.data import Document

    document = Document(text, "")
    for step in steps:
        if (result := step.filter(document)) is not True:
            return result[1], None
    return None, document.text


def print_verdicts(pages: str) -> None:
    choices = {"web": filters().values()} | {name: [step] for name, step in filters().items()}
    with open(pages, "rb") as lines:
        for text in (json.loads(line)["text"] for line in lines):
            print(json.dumps({name: verdict(text, steps) for name, steps in choices.items()}))


def filter_corpus(source: str, out: str) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.writers import ParquetWriter

    reader, writer = ParquetReader(source, read_metadata=False), ParquetWriter(f"{out}/kept")
    steps = [reader, *filters().values(), writer]
    LocalPipelineExecutor(steps, tasks=2, workers=2, logging_dir=f"{out}/logs").run()


if __name__ == "__main__":
    if len(sys.argv) == 2:
        print_verdicts(sys.argv[1])
    else:
        filter_corpus(*sys.argv[1:])
