"""Scores the model on tasks, and writes samples of its text, during training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from shardmill.console import say
from shardmill.evals.likelihood import TokenizedTask, WindowScore, default_batch_tokens
from shardmill.evals.shared_prefix import PrefixSharing
from shardmill.evals.tasks import EvalTask
from shardmill.model.any_model import context_of, evaluating
from shardmill.model.generation import Sampling, complete, start_completions
from shardmill.model.hf.base import Base
from shardmill.model.hf.transformers_class import load_class, read_config
from shardmill.model.weights import empty_gpt, load_state, unique_state
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.chat import ChatEncoder
from shardmill.training.callbacks.step import Evaluation
from shardmill.training.checkpoint.state import CheckpointState
from shardmill.training.distributed import full_tensor
from shardmill.training.trainer import Metrics, Trainer

_SAMPLE_TOKENS, _SAMPLING = 100, Sampling(temperature=0.8)


class TaskScores(Evaluation):
    """The ranks take turns at each task's batches."""

    def __init__(
        self,
        trainer: Trainer,
        tasks: dict[str, EvalTask],
        tokenizer: Tokenizer,
        state: CheckpointState,
        must_stop: Callable[[], bool],
    ) -> None:
        super().__init__(trainer.config.evals.eval_every, must_stop)
        self._state = state
        max_seq_len = _max_seq_len(trainer, state)
        batch_tokens = default_batch_tokens(trainer.device)
        self._tasks = {
            name: TokenizedTask(task, tokenizer, max_seq_len, batch_tokens, _base(state))
            for name, task in tasks.items()
        }
        for task in self._tasks.values():
            if task.note and trainer.is_main:
                say(task.note)

    def measure(self, trainer: Trainer) -> Metrics | None:
        ranks, scores = trainer.ranks, {}
        with _whole_model(trainer, self._state) as model:
            sharing = PrefixSharing(model)
            for name, task in self._tasks.items():
                own: dict[int, WindowScore] = {}
                for first in range(0, len(task.batches), ranks.world_size):
                    if self._must_stop():
                        return None
                    if first + ranks.rank < len(task.batches):
                        own |= task.score(sharing, task.batches[first + ranks.rank])
                found = {index: each for part in ranks.gather(own) for index, each in part.items()}
                scores[name] = task.metrics(found)
        return {"tasks": scores}


class Samples(Evaluation):
    """Samples use the same random draws each time, so that only the model changes their text."""

    def __init__(
        self,
        trainer: Trainer,
        tokenizer: Tokenizer,
        state: CheckpointState,
        must_stop: Callable[[], bool],
    ) -> None:
        super().__init__(trainer.config.evals.sample_every, must_stop)
        self._tokenizer, self._state = tokenizer, state
        prompts = trainer.config.evals.sample_prompt
        self._prompts = list(prompts or [""])
        self._chat = ChatEncoder(tokenizer) if state.is_chat and prompts else None

    def measure(self, trainer: Trainer) -> Metrics | None:
        if self._must_stop():
            return None
        ranks, base = trainer.ranks, _base(self._state)
        own = start_completions(
            self._tokenizer,
            self._prompts[ranks.share(len(self._prompts))],
            1,
            _SAMPLE_TOKENS,
            trainer.config.order.seed,
            [],
            self._chat,
            stop_ids=base.stop_ids if base else (),
        )
        max_seq_len = _max_seq_len(trainer, self._state)
        with _whole_model(trainer, self._state) as model:
            for each in own:  # one at a time, so that the number of ranks changes nothing
                list(complete(model, [each], _SAMPLING, max_seq_len, self._tokenizer.vocab_size))
        samples = [{"prompt": each.prompt_text, "text": each.text} for each in own]
        return {"samples": [sample for part in ranks.gather(samples) for sample in part]}


def _max_seq_len(trainer: Trainer, state: CheckpointState) -> int:
    return min(state.max_seq_len, context_of(trainer.model) or state.max_seq_len)


def _base(state: CheckpointState) -> Base | None:
    return Base(**state.base) if state.base else None


@contextmanager
def _whole_model(trainer: Trainer, state: CheckpointState) -> Iterator[nn.Module]:
    """Yield the model, ready to evaluate. FSDP needs a copy, as ranks make different passes."""
    model = trainer.model
    if trainer.is_sharded:
        weights = {n: full_tensor(t.detach()).cpu() for n, t in unique_state(model).items()}
        if state.shape:
            model = empty_gpt(state.shape)
            load_state(model, weights, "the copy", assign=True)
        else:
            model = load_class(read_config(state.transformers or {}), weights)
        model.to(trainer.device.torch_device)
    with trainer.passes.eagerly(), evaluating(model), trainer.device.autocast():
        yield model
