"""Reads tasks as they are published, builds their prompts, and computes their scores.

An *example* is of one of three kinds. In *multiple choice*, one context has several endings. In a
*schema*, several contexts have one ending. A *completion* has one of each, and the model must
predict every token of the ending. *Shots* are solved examples that go before the one to be scored.

`files.py` reads a file's rows, and `layouts.py` turns each into an example of `examples.py`.
`task.py` draws the shots, and `scores.py` turns likelihoods into verdicts and scores. Both follow
a *scoring*: the rules of EleutherAI's lm-evaluation-harness, or those of nanochat's CORE.
`choosing.py` finds the tasks that a user asks for, `hub.py` has those with names, and `core.py`
has the 22 of CORE.
"""

from shardmill.evals.tasks.choosing import TASKS, absolute_task, read_tasks
from shardmill.evals.tasks.scores import ExampleResult, describe_scores, perplexity, task_scores
from shardmill.evals.tasks.task import EvalTask

__all__ = [
    "TASKS",
    "EvalTask",
    "ExampleResult",
    "absolute_task",
    "describe_scores",
    "perplexity",
    "read_tasks",
    "task_scores",
]
