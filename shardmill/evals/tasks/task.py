"""A task: its examples, the shots before each, and the texts that the model reads."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal

from shardmill.errors import SettingError, named
from shardmill.evals.tasks.examples import ChoiceExample, Example

Scoring = Literal["harness", "core"]

_SEED = 1234  # of the shots, in both the harness and nanochat


@dataclass(frozen=True)
class EvalTask:
    """The examples to score. `numbers` and `shots` have an item for each."""

    name: str
    examples: Sequence[Example]
    numbers: Sequence[int]  # the example's place among those of its file, from 0
    shots: Sequence[Sequence[Example]]
    scoring: Scoring = "harness"
    separator: str = " "  # goes between a context and its ending

    def texts(self) -> list[str]:
        """Return each example's context and right answer as one text, without shots."""
        return [self.separator.join(each.pairs()[each.answer]) for each in self.examples]

    def pairs(self, index: int) -> list[tuple[str, str]]:
        """Return the prompt and the ending of each alternative of an example.

        A space that ends the separator goes with the ending, as it does in a token.
        """
        example, label = self.examples[index], self.separator.removesuffix(" ")
        solved = [f"{shot.as_shot(self.separator)}\n\n" for shot in self.shots[index]]
        opening, space = "".join([example.heading, *solved]), self.separator[len(label) :]
        return [(opening + context + label, space + ending) for context, ending in example.pairs()]


def harness_task(
    name: str,
    examples: Sequence[Example],
    limit: int | None,
    shots: int,
    pool: Sequence[Example] | None = None,
    spare: int = 1,
) -> EvalTask:
    """Draw shots as the harness does, from `pool` or else from all of `examples`.

    One generator serves all examples in turn. It draws `spare` more than are needed, in case an
    example draws itself. No example is ever its own shot.
    """
    pool = examples if pool is None else pool
    generator, scored, drawn_shots = random.Random(_SEED), examples[:limit], []
    check_shots(name, shots, len(pool) - spare)
    for example in scored:
        drawn = generator.sample(range(len(pool)), shots + spare) if shots else []
        reserve = (index for index in range(len(pool)) if index not in drawn)
        others = (pool[index] for index in chain(drawn, reserve) if pool[index] != example)
        drawn_shots.append(list(islice(others, shots)))
        check_shots(name, shots, len(drawn_shots[-1]))
    return EvalTask(name, scored, range(len(scored)), drawn_shots)


def core_task(
    name: str,
    examples: Sequence[Example],
    limit: int | None,
    shots: int,
    order: Sequence[int] | None = None,
    separator: str = " ",
) -> EvalTask:
    """Draw shots as nanochat does: from the other scored examples, with a seed for each place.

    `order` has the examples' numbers, if they are not scored in the order of their file.
    """
    check_shots(name, shots, len(examples) - 1)
    numbers = range(len(examples)) if order is None else order
    # A limit that leaves too few examples for the shots does not limit those.
    pool = [_trimmed(examples[number]) for number in numbers[: limit and max(limit, shots + 1)]]
    scored, drawn_shots = pool[:limit], []
    for place in range(len(scored)):
        drawn = random.Random(_SEED + place).sample(range(len(pool) - 1), shots)
        drawn_shots.append([pool[index + (index >= place)] for index in drawn])
    return EvalTask(name, scored, numbers[:limit], drawn_shots, "core", separator)


def check_shots(name: str, shots: int, available: int) -> None:
    if shots > available:
        raise SettingError(
            f"{name} has too few other examples for {named('shots', shots)}: "
            f"give at most {available}",
            "shots",
        )


def _trimmed(example: Example) -> Example:
    """Strip the white space around a completion's context, as nanochat does."""
    if example.kind != "completion":
        return example
    [(context, ending)] = example.pairs()
    return ChoiceExample(context.strip(), [ending])
