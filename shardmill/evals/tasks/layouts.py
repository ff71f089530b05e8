"""The layouts in which tasks are published, each with the function that makes a row an example.

A benchmark's own layout gets the prompt that lm-evaluation-harness gives that benchmark. In a
*plain* layout, the file holds the whole prompt.
"""

import re
from collections.abc import Callable
from itertools import takewhile
from string import ascii_uppercase
from typing import NamedTuple

from shardmill.evals.tasks.examples import (
    ChoiceExample,
    Example,
    LastWordExample,
    SchemaExample,
    SubjectExample,
)
from shardmill.evals.tasks.fields import Fields
from shardmill.readers.fields.conversations import parsed_cell

Reading = Callable[[Fields], Example]


class Layout(NamedTuple):
    fields: tuple[str, ...]  # a file has this layout if its first row has all of these
    readings: tuple[Reading, ...]  # the ways to read a row. One of them must fit every row
    is_plain: bool = False
    check: Callable[[Fields], bool] | None = None  # if other data may have the same fields

    def fits(self, row: Fields) -> bool:
        return all(name in row for name in self.fields) and (not self.check or self.check(row))


def answer_by_number(row: Fields) -> Example:
    question, choices = _question_and_choices(row)
    return ChoiceExample(question, choices, row.index("answer", len(choices)))


def _answer_by_letter(row: Fields) -> Example:
    question, choices = _question_and_choices(row)
    letters = list(ascii_uppercase[: len(choices)])
    letters = [each.lower() for each in letters] if str(row.get("answer")).islower() else letters
    expected = f"the letter of the right choice, from {letters[0]} to {letters[-1]}"
    return ChoiceExample(question, choices, row.position("answer", letters, expected))


def _answer_by_text(row: Fields) -> Example:
    question, choices = _question_and_choices(row)
    return ChoiceExample(question, choices, row.position("answer", choices, "one of the choices"))


def _question_and_choices(row: Fields) -> tuple[str, list[str]]:
    """Take the choices from their list, or else from the columns A, B and so on."""
    question = row.text("question", may_be_empty=True)
    for name in ("passage", "context", "article"):
        if isinstance(passage := row.get(name), str) and passage.strip() not in question:
            raise ValueError(
                f"the model would not see its {name!r}. Write that into 'question', or remove it"
            )
    if "choices" in row or "B" not in row:
        return question, row.texts("choices")
    columns = list(takewhile(row.__contains__, ascii_uppercase))
    while len(columns) > 2 and row.get(columns[-1]) in (None, ""):
        columns.pop()
    return question, [row.text(name) for name in columns]


def _query(row: Fields) -> Example:
    query, choices = row.text("query", may_be_empty=True), row.texts("choices", may_be_empty=True)
    return ChoiceExample(query, choices, row.index("gold", len(choices)))


def _schema(row: Fields) -> Example:
    contexts = row.texts("context_options")
    return SchemaExample(contexts, row.text("continuation"), row.index("gold", len(contexts)))


def _completion(row: Fields) -> Example:
    context, ending = (row.text(name, may_be_empty=True) for name in ("context", "continuation"))
    return ChoiceExample(context, [ending])


def _lambada(row: Fields) -> Example:
    context, _, word = row.text("text").rpartition(" ")
    return LastWordExample(context, [word])


def _has_only_text(row: Fields) -> bool:
    """Whether a row is like LAMBADA's. A text with a label, say, is no task of last words."""
    return {name.strip().lower() for name in row.names} <= {"text", "domain", "id", "idx"}


def _hellaswag(row: Fields) -> Example:
    topic, start = row.text("activity_label"), row.text("ctx_a", may_be_empty=True)
    end, endings = row.text("ctx_b", may_be_empty=True), row.texts("endings", may_be_empty=True)
    context = _without_markup(f"{topic}: {start} {end.capitalize()}")
    answer = row.index("label", len(endings))
    return ChoiceExample(context, [_without_markup(ending) for ending in endings], answer)


def _without_markup(text: str) -> str:
    """Remove tags such as [title] and [step], which HellaSwag's examples from WikiHow have."""
    sentences = text.strip().replace(" [title]", ". ")
    return re.sub(r"\[.*?\]", "", sentences).replace("  ", " ")


def _arc(row: Fields) -> Example:
    """Read a row as the Hub has it, or as AI2 does, with the choices inside the question."""
    if isinstance(nested := row.get("question"), dict):
        question, choices = Fields(nested).text("stem"), nested.get("choices")
    else:
        question, choices = row.text("question"), row.get("choices")
    return _labelled(row, f"Question: {question}\nAnswer:", choices)


def _openbookqa(row: Fields) -> Example:
    return _labelled(row, row.text("question_stem"), row.get("choices"))


def _labelled(row: Fields, context: str, choices: object) -> Example:
    choices = parsed_cell(choices)
    if isinstance(choices, list) and all(isinstance(each, dict) for each in choices):
        choices = {key: [each.get(key) for each in choices] for key in ("text", "label")}
    if not isinstance(choices, dict):
        raise row.wrong("choices", '{"text": [...], "label": [...]}')
    texts, labels = Fields(choices).texts("text", may_be_empty=True), Fields(choices).texts("label")
    if not len(texts) == len(labels) == len(set(labels)):
        raise ValueError("each of its choices must have a 'label' of its own")
    answer = row.position("answerKey", labels, f"one of its labels, {', '.join(labels):.40}")
    return ChoiceExample(context, texts, answer)


def _piqa(row: Fields) -> Example:
    goal, *choices = (row.text(name, may_be_empty=True) for name in ("goal", "sol1", "sol2"))
    return ChoiceExample(f"Question: {goal}\nAnswer:", choices, row.index("label", 2))


def _winogrande(row: Fields) -> Example:
    start, blank, ending = row.text("sentence").partition("_")
    if not blank:
        raise row.wrong("sentence", "a sentence with _ where an option goes")
    contexts = [start + row.text(name) for name in ("option1", "option2")]
    return SchemaExample(contexts, ending.strip(), row.index("answer", 2, first=1))


def _boolq(row: Fields) -> Example:
    """SuperGLUE has the answer in `label`, and Google's release has it in `answer`."""
    name = "label" if "label" in row else "answer"
    truth = {"false": 0, "no": 0, "true": 1, "yes": 1}.get(str(row.get(name)).strip().lower())
    context = f"{row.text('passage')}\nQuestion: {row.text('question')}?\nAnswer:"
    return ChoiceExample(context, ["no", "yes"], row.index(name, 2) if truth is None else truth)


def _mmlu(row: Fields) -> Example:
    question, letters = row.text("question", may_be_empty=True).strip(), list("ABCD")
    choices = row.texts("choices", may_be_empty=True)
    if len(choices) != len(letters):
        raise row.wrong("choices", "four texts")
    lines = [f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True)]
    context = "\n".join([question, *lines, "Answer:"])
    return SubjectExample(context, letters, row.index("answer", 4), row.text("subject"))


def _is_mmlu(row: Fields) -> bool:
    """Whether a row has exactly MMLU's shape, since a plain question may have a subject too."""
    choices = parsed_cell(row.get("choices"))
    has_four = isinstance(choices, list) and len(choices) == 4
    return len(row.names) == 4 and has_four and str(row.get("answer")).isdecimal()


_ANY_ANSWER = answer_by_number, _answer_by_letter, _answer_by_text

QUESTION = Layout(("question", "choices", "answer"), _ANY_ANSWER, is_plain=True)
QUERY = Layout(("query", "choices", "gold"), (_query,), is_plain=True)
SCHEMA = Layout(("context_options", "continuation", "gold"), (_schema,), is_plain=True)
COMPLETION = Layout(("context", "continuation"), (_completion,), is_plain=True)
LAMBADA = Layout(("text",), (_lambada,))
HELLASWAG = Layout(("activity_label", "ctx_a", "ctx_b", "endings", "label"), (_hellaswag,))
ARC = Layout(("question", "answerKey"), (_arc,))
PIQA = Layout(("goal", "sol1", "sol2", "label"), (_piqa,))
WINOGRANDE = Layout(("sentence", "option1", "option2", "answer"), (_winogrande,))
BOOLQ = Layout(("passage", "question", "label"), (_boolq,))
MMLU = Layout(("question", "subject", "choices", "answer"), (_mmlu,))

# The layouts that any file may have, of which the first that fits is taken.
LAYOUTS = (
    MMLU._replace(check=_is_mmlu),
    QUESTION,
    Layout(("question", "A", "B", "answer"), _ANY_ANSWER, is_plain=True),
    QUERY,
    SCHEMA,
    COMPLETION,
    HELLASWAG,
    ARC,
    Layout(("question_stem", "choices", "answerKey"), (_openbookqa,)),
    PIQA,
    WINOGRANDE,
    BOOLQ,
    Layout(("passage", "question", "answer"), (_boolq,)),
    LAMBADA._replace(check=_has_only_text),
)
