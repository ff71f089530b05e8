"""`shardmill generate`: samples text from a model, and prints it as it grows."""

import io
import json
import secrets
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from shardmill.calls import Facts, operation
from shardmill.console import plural, printable, say
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.model.any_model import context_of
from shardmill.model.device import pick_device
from shardmill.model.generation import Completion, Sampling, complete, start_completions
from shardmill.runs.options import GenerateModelOptions, GenerateOptions
from shardmill.runs.trained_model import TrainedModel
from shardmill.tokenizer.chat import ChatEncoder

_BETWEEN_SAMPLES = "---\n"
# These are printed unescaped. Ordinary text has no-break spaces, wide spaces and joiners, and none
# of them controls a terminal.
_HARMLESS_CHARACTERS = "\n\t\xa0\u202f\u3000\u200c\u200d"


@dataclass(frozen=True)
class Sample(Facts):
    prompt: str
    text: str  # what follows the prompt
    tokens: list[int]  # the new ids
    ended: str | None  # why it ended: "stop" or "length"

    @classmethod
    def of(cls, completion: Completion) -> "Sample":
        return cls(completion.prompt_text, completion.text, completion.tokens, completion.ended)


class Samples(Iterator[Sample]):
    """Yields the finished samples. A printer reads `growing` instead, to show text as it comes."""

    def __init__(self, growing: Iterator[Completion]) -> None:
        self.growing = growing

    def __next__(self) -> Sample:
        return Sample.of(next(each for each in self.growing if each.ended))


@operation(GenerateModelOptions)
def generate(options: GenerateModelOptions) -> Samples:
    """Sample text from a model. Return a list of the samples, each as `--json` prints it.

    A sample has `prompt`, `text` (what follows the prompt), `tokens` and `ended`.

    >>> _ = shardmill.train("shards/web", out="runs/doc", steps=2, seq_len=32, batch_size=2)
    >>> [sample] = shardmill.generate("runs/doc", "Once", max_tokens=5)
    >>> sample.prompt
    'Once'
    """
    return Samples(grow_samples(TrainedModel(options.model), options))


def grow_samples(model: TrainedModel, options: GenerateOptions) -> Iterator[Completion]:
    """Generate the samples, and yield each in turn: repeatedly as it grows, then once ended."""
    device = pick_device(options.device, options.precision)
    max_seq_len = model.max_seq_len(options.seq_len)
    chat = _chat_encoder(model, options)
    tokenizer = model.require_tokenizer()
    completions = start_completions(
        tokenizer,
        options.prompts,
        samples=options.samples,
        max_tokens=options.max_tokens,
        seed=secrets.randbelow(10**6) if options.seed is None else options.seed,
        stops=options.stop,
        chat=chat,
        system=options.system,
        stop_ids=model.base.stop_ids if model.base else (),
    )
    longest = max(len(completion.prompt) for completion in completions)
    _check_prompt_length(model, longest, max_seq_len, is_chat=chat is not None)

    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.min_p)
    with model.running_on(device, "batch_size"):
        for first in range(0, len(completions), options.batch_size):
            batch = completions[first : first + options.batch_size]
            rounds = complete(model.module, batch, sampling, max_seq_len, tokenizer.vocab_size)
            for completion in batch:
                while not completion.ended:
                    yield completion
                    next(rounds)  # this adds a token to every unfinished sample of the batch
                yield completion


def _chat_encoder(model: TrainedModel, options: GenerateOptions) -> ChatEncoder | None:
    """Return the encoder that turns a prompt into a conversation, or None to continue raw text."""
    is_chat = model.weights.is_chat if options.chat is None else options.chat
    if not is_chat:
        if options.system is not None:
            raise SettingError(f"{named('system')} needs {named('chat', True)}", "system")
        return None
    if "" in options.prompts:
        raise SettingError(
            f"{model.name} was trained on conversations: give a {named('prompt')} to reply to, "
            f"or {named('chat', False)} for raw text",
            "prompt",
        )
    encoder = ChatEncoder(model.require_tokenizer())
    say(f"using {encoder.description}")
    return encoder


def _check_prompt_length(model: TrainedModel, length: int, max_seq_len: int, is_chat: bool) -> None:
    """Refuse a conversation that is too long for the model. Raw text is continued from its end."""
    if length <= max_seq_len:
        return
    if not is_chat:
        say(f"the model reads {max_seq_len:,} tokens, so it sees only the end of {length:,}")
        return
    advice = "shorten it"
    context = context_of(model.module)
    if context is None or length <= context:
        advice += f", or raise {named('seq_len')}"
    raise ShardmillError(
        f"the prompt has {length:,} tokens with its chat template, and the model reads "
        f"{max_seq_len:,}: {advice}"
    )


def print_samples(samples: Samples, options: GenerateModelOptions) -> None:
    """Print each sample as it grows, or as JSON once it has ended. Then print a summary."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has every character
    finished: list[Completion] = []
    started = 0.0
    printed: int | None = None  # how many characters of the current sample's text
    for completion in samples.growing:
        started = started or time.perf_counter()  # after the model has been loaded
        if not options.json:
            if printed is None:
                _write((_BETWEEN_SAMPLES if finished else "") + completion.opening)
            _write(completion.text[printed:])
            printed = len(completion.text)
        if completion.ended:
            print(json.dumps(Sample.of(completion)) if options.json else "", flush=True)
            finished.append(completion)
            printed = None
    say(_summary(finished, time.perf_counter() - started, options))


def _write(text: str) -> None:
    """Print text. On a terminal, escape control codes, which a model can write like any text."""
    shown = printable(text, keep=_HARMLESS_CHARACTERS) if sys.stdout.isatty() else text
    print(shown, end="", flush=True)


def _summary(completions: list[Completion], seconds: float, options: GenerateOptions) -> str:
    tokens = sum(len(completion.tokens) for completion in completions)
    parts = [plural(tokens, "token"), f"{tokens / seconds:,.0f} a second"]
    parts.append(named("seed", completions[0].seed) if options.temperature else "greedy")
    if any(completion.ended == "length" for completion in completions):
        parts.append(f"cut at {named('max_tokens', options.max_tokens)}")
    return f"[{', '.join(parts)}]"
