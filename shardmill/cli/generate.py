"""python -m train.generate"""

import io
import json
import math
import secrets
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from shardmill.cli.command import Parser, count
from shardmill.cli.model_flags import MODEL_HELP, add_machine_flags
from shardmill.io.console import plural, say

if TYPE_CHECKING:
    from shardmill.model.generation import Completion
    from shardmill.tokenizer import Tokenizer

_BETWEEN_SAMPLES = "---\n"
_EXAMPLES = """examples:
  python -m train.generate runs/demo --prompt "Once upon a time" --samples 3
  python -m train.generate gpt2 --prompt "The capital of France is" --temperature 0
  python -m train.generate runs/tuned --chat --prompt "Why is the sky blue?"
"""


def main(prog: str, arguments: Sequence[str]) -> None:
    args = _parse(arguments)

    from shardmill.model.device import pick_device
    from shardmill.model.generation import Sampling, complete
    from shardmill.training.run import open_trained

    device = pick_device(args.device, args.precision)
    trained = open_trained(args.model, args.seq_len)
    model, tokenizer = trained.model, trained.need_tokenizer()
    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.min_p)
    samples = _samples(args, tokenizer)
    if (longest := max(len(completion.prompt) for _, completion in samples)) > trained.reach:
        say(f"the model reads {trained.reach:,} tokens, so it sees only the end of {longest:,}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has every character

    with trained.running_on(device, "--batch-size"):
        started = time.perf_counter()
        for first in range(0, len(samples), args.batch_size):
            batch = samples[first : first + args.batch_size]
            completions = [completion for _, completion in batch]
            steps = complete(model, completions, sampling, trained.reach, tokenizer.vocab_size)
            for number, (prompt, completion) in enumerate(batch, first):
                if args.json:
                    _print_json(prompt, completion, steps)
                else:
                    opening = (_BETWEEN_SAMPLES if number else "") + ("" if args.chat else prompt)
                    _stream(opening, completion, steps)
    _summarize(args, [completion for _, completion in samples], time.perf_counter() - started)


def _parse(arguments: Sequence[str] | None) -> Namespace:
    parser = Parser("python -m train.generate", "Continue a text, or answer it.", _EXAMPLES)
    add = parser.add_argument
    add("model", metavar="RUN|HF_NAME", help=MODEL_HELP)
    add("--prompt", action="append", metavar="TEXT", help="may be repeated (none: a new document)")
    add("--chat", action="store_true", help="reply to the prompt as the assistant")
    add("--system", metavar="TEXT", help="with --chat: the system message")
    add("--samples", type=count, default=1, metavar="N", help="for each prompt (1)")
    add("--max-tokens", type=count, default=200, metavar="N", help="new tokens at most (200)")
    add("--stop", action="append", default=[], metavar="TEXT", help="end there; may be repeated")
    add("--seq-len", type=count, metavar="N", help="tokens that the model sees (as in training)")
    add("--batch-size", type=count, default=16, metavar="N", help="samples made at once (16)")
    add("--json", action="store_true", help="print one object a line, for each sample")
    add = parser.add_argument_group("sampling, in the order applied").add_argument
    add("--temperature", type=float, default=0.8, metavar="T", help="0 is greedy (0.8)")
    add("--top-k", type=count, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, default=1, metavar="P", help="keep the fewest that add up to P")
    add("--min-p", type=float, default=0, metavar="P", help="drop any below P x the likeliest")
    add("--seed", type=int, metavar="N", help="the same seed gives the same text (a random one)")
    add_machine_flags(parser)
    args = parser.parse_args(arguments)
    if args.seed is None:
        args.seed = secrets.randbelow(10**6)
    for holds, rule in [
        (0 <= args.temperature < math.inf, "--temperature is a number, 0 or more"),
        (0 < args.top_p <= 1, "--top-p is above 0 and at most 1"),
        (0 <= args.min_p <= 1, "--min-p is from 0 to 1"),
        (args.seed >= 0, "--seed is 0 or more"),
        (all(args.stop), "--stop cannot be empty"),
        (args.chat or args.system is None, "--system needs --chat"),
        (args.prompt or not args.chat, "--chat needs a --prompt to reply to"),
    ]:
        if not holds:
            parser.error(rule)
    return args


def _samples(args: Namespace, tokenizer: "Tokenizer") -> list[tuple[str, "Completion"]]:
    """Each sample's prompt as it was typed, and its completion, still empty."""
    from shardmill.model.generation import Completion
    from shardmill.readers.options import unescape

    prompts, stops = args.prompt or [""], [unescape(stop) for stop in args.stop]
    if args.chat:
        from shardmill.tokenizer.chat import ChatEncoder

        chat = ChatEncoder(tokenizer)
        say(f"using {chat.description}")
        system = [] if args.system is None else [{"role": "system", "content": args.system}]
        encoded = [chat.prompt([*system, {"role": "user", "content": text}]) for text in prompts]
        stops.append(chat.end_of_turn_text)
    else:
        encoded = [tokenizer.encode_documents([text]).tokens for text in prompts]
    return [
        (text, Completion(tokenizer, tokens.tolist(), args.max_tokens, [args.seed, number], stops))
        for text, tokens in zip(prompts, encoded, strict=True)
        for number in range(args.samples)
    ]


def _stream(opening: str, completion: "Completion", steps: Iterator[None]) -> None:
    """Print one completion as it grows. The others of its batch grow meanwhile."""
    print(opening, end="", flush=True)
    shown = 0
    while not completion.ended:
        print(completion.text[shown:], end="", flush=True)
        shown = len(completion.text)
        next(steps)
    print(completion.text[shown:], flush=True)


def _print_json(prompt: str, completion: "Completion", steps: Iterator[None]) -> None:
    while not completion.ended:
        next(steps)
    result = {"text": completion.text, "tokens": completion.tokens, "ended": completion.ended}
    print(json.dumps({"prompt": prompt, **result}), flush=True)


def _summarize(args: Namespace, completions: list["Completion"], seconds: float) -> None:
    tokens = sum(len(completion.tokens) for completion in completions)
    facts = [plural(tokens, "token"), f"{tokens / seconds:,.0f} a second"]
    facts.append(f"--seed {args.seed}" if args.temperature else "greedy")
    if any(completion.ended == "length" for completion in completions):
        facts.append(f"cut at --max-tokens {args.max_tokens}")
    say(f"[{', '.join(facts)}]")
