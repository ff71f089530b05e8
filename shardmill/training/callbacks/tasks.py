"""Tasks and samples during training, shared among the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardmill.console import say
from shardmill.evals.likelihood import TokenizedTask, usual_batch_tokens
from shardmill.evals.tasks import Likelihood
from shardmill.model.any_model import context_of, evaluating
from shardmill.model.generation import Sampling, complete, start_completions
from shardmill.model.hf.base import Base
from shardmill.model.hf.transformers_class import load_class, read_config
from shardmill.model.weights import empty_gpt, load_state, unique_state
from shardmill.tokenizer.chat import ChatEncoder
from shardmill.training.config.plan import TrainPlan
from shardmill.training.distributed import full_tensor

_SAMPLE_TOKENS, _SAMPLING = 100, Sampling(temperature=0.8)


class ScheduledEvals:
    """Each measure gives None if `must_stop`, which all ranks ask together, cut it short."""

    def __init__(self, plan: TrainPlan, model: nn.Module) -> None:
        self._plan, self._model, self._ranks = plan, model, plan.ranks
        self._max_seq_len = min(plan.max_seq_len, context_of(model) or plan.max_seq_len)
        self._tasks, self._chat = dict[str, TokenizedTask](), None
        self._base = Base(**plan.base) if plan.base else None
        if (tokenizer := plan.corpus.tokenizer) is None:
            return
        sizes = self._max_seq_len, usual_batch_tokens(plan.ranks.device)
        self._tasks = {
            name: TokenizedTask(t, tokenizer, *sizes, self._base) for name, t in plan.tasks.items()
        }
        for task in self._tasks.values():
            if task.note and plan.ranks.is_main:
                say(task.note)
        if plan.corpus.is_chat and plan.settings.sample_prompt:
            self._chat = ChatEncoder(tokenizer)

    def score_tasks(self, must_stop: Callable[[], bool]) -> dict[str, Any] | None:
        ranks, scores = self._ranks, {}
        with self._whole_model() as model:
            for name, task in self._tasks.items():
                own: dict[int, Likelihood] = {}
                for first in range(0, len(task.batches), ranks.world_size):
                    if must_stop():
                        return None
                    for batch in task.batches[first + ranks.rank : first + ranks.rank + 1]:
                        own |= task.score(model, batch)
                found = {index: each for part in ranks.gather(own) for index, each in part.items()}
                scores[name] = task.metrics(found)
        return {"tasks": scores}

    def sample(self, must_stop: Callable[[], bool]) -> dict[str, Any] | None:
        """With the same draws each time, so that only the model changes the text."""
        ranks, settings, tokenizer = self._ranks, self._plan.settings, self._plan.corpus.tokenizer
        assert tokenizer is not None
        if must_stop():
            return None
        prompts = list(settings.sample_prompt or [""])
        own = start_completions(
            tokenizer,
            prompts[ranks.share(len(prompts))],
            1,
            _SAMPLE_TOKENS,
            settings.seed,
            [],
            self._chat,
            stop_ids=self._base.stop_ids if self._base else (),
        )
        with self._whole_model() as model:
            for each in own:  # one at a time, so that the number of ranks changes nothing
                list(complete(model, [each], _SAMPLING, self._max_seq_len, tokenizer.vocab_size))
        samples = [{"prompt": each.prompt_text, "text": each.text} for each in own]
        return {"samples": [sample for part in ranks.gather(samples) for sample in part]}

    @contextmanager
    def _whole_model(self) -> Iterator[nn.Module]:
        """Under FSDP a copy, since here the ranks make different passes."""
        plan, device, model = self._plan, self._ranks.device, self._model
        if plan.is_sharded:
            weights = {n: full_tensor(t.detach()).cpu() for n, t in unique_state(model).items()}
            if plan.config:
                load_state(model := empty_gpt(plan.config), weights, "the copy", assign=True)
            else:
                model = load_class(read_config(plan.transformers_config or {}), weights)
            model.to(device.torch_device)
        with eagerly(plan), evaluating(model), device.autocast():
            yield model


def eagerly(plan: TrainPlan) -> Any:
    """Compiled blocks would compile again for each new length, up to a limit that is fatal."""
    return torch.compiler.set_stance("force_eager" if plan.settings.compile else "default")
