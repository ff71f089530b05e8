"""The kinds of example that a task may hold."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["multiple choice", "schema", "completion"]


@dataclass(frozen=True)
class ChoiceExample:
    """A context with several endings to choose from, or with one to complete it."""

    context: str
    choices: list[str]
    answer: int = 0  # the index of the right choice

    @property
    def kind(self) -> Kind:
        return "multiple choice" if len(self.choices) > 1 else "completion"

    @property
    def heading(self) -> str:
        """The text that opens the prompt, before any shots."""
        return ""

    def pairs(self) -> list[tuple[str, str]]:
        """Return the context and the ending of each alternative."""
        return [(self.context, choice) for choice in self.choices]

    def as_shot(self, separator: str) -> str:
        return self.context + separator + self.choices[self.answer]

    def without_spaces(self) -> "ChoiceExample":
        """Drop the spaces where the context and an ending meet, since the prompt adds one."""
        choices = [choice.lstrip(" ") for choice in self.choices]
        return ChoiceExample(self.context.rstrip(" "), choices, self.answer)


@dataclass(frozen=True)
class LastWordExample(ChoiceExample):
    """A passage of LAMBADA, whose one choice is its last word."""

    def as_shot(self, separator: str) -> str:
        """Put a second space before the word, since the harness does."""
        return super().as_shot(separator + " ")


@dataclass(frozen=True)
class SubjectExample(ChoiceExample):
    """A question of MMLU, whose prompt names its subject."""

    subject: str = ""

    @property
    def heading(self) -> str:
        about = self.subject.replace("_", " ")
        return f"The following are multiple choice questions (with answers) about {about}.\n\n"


@dataclass(frozen=True)
class SchemaExample:
    """Several contexts, of which one fits the ending best. Its methods are as `ChoiceExample`'s."""

    contexts: list[str]
    ending: str
    answer: int  # the index of the right context

    @property
    def kind(self) -> Kind:
        return "schema"

    @property
    def heading(self) -> str:
        return ""

    def pairs(self) -> list[tuple[str, str]]:
        return [(context, self.ending) for context in self.contexts]

    def as_shot(self, separator: str) -> str:
        return self.contexts[self.answer] + separator + self.ending

    def without_spaces(self) -> "SchemaExample":
        contexts = [context.rstrip(" ") for context in self.contexts]
        return SchemaExample(contexts, self.ending.lstrip(" "), self.answer)


Example = ChoiceExample | SchemaExample
