"""`shardmill generate`, and the flags that it shares with evaluate and export."""

import io
import json
import sys
import time
from argparse import SUPPRESS, BooleanOptionalAction
from collections.abc import Sequence
from typing import Any

from shardmill.cli.command import Parser
from shardmill.console import plural, printable, say

_BETWEEN_SAMPLES = "---\n"
# Ordinary text has these no-break spaces, wide spaces and joiners, and no terminal obeys them.
_PART_OF_TEXT = "\n\t\xa0\u202f\u3000\u200c\u200d"
_EXAMPLES = """examples:
  shardmill generate runs/demo --prompt "Once upon a time" --samples 3
  shardmill generate gpt2 --prompt "The capital of France is" --temperature 0
  shardmill generate runs/chat --prompt "Why is the sky blue?"
"""


def model_parser(prog: str, description: str, examples: str = "", runs: bool = True) -> Parser:
    """Flags that are not given are left out, so that the library's defaults hold."""
    parser = Parser(prog, description, examples)
    parser.argument_default = SUPPRESS
    about = "a run or one of its checkpoints, a transformers folder, or a Hub name such as gpt2"
    parser.add_argument("model", metavar="RUN|HF_NAME", help=about)
    if runs:
        add = parser.add_argument_group("machine").add_argument
        add("--device", metavar="auto|cpu|cuda", help="where to run (auto)")
        # In bf16, GPT-2's logits near -100 would come in steps of 0.5.
        about = "of matmuls (fp32). 16 bits are faster on a GPU, but round the logits"
        add("--precision", metavar="fp32|bf16|fp16", help=about)
    return parser


def main(prog: str, arguments: Sequence[str]) -> None:
    given = vars(_parser(prog).parse_args(arguments))

    from shardmill.readers.options import unescape
    from shardmill.runs.run import Run

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has every character
    run = Run(given.pop("model"))
    run.watch = printer = _Printer(given.pop("json", False))
    given["stop"] = [unescape(stop) for stop in given.get("stop", ())]
    run.generate(**given)

    tokens = sum(len(sample.tokens) for sample in printer.done)
    rate = tokens / (time.perf_counter() - printer.started)
    facts = [plural(tokens, "token"), f"{rate:,.0f} a second"]
    facts.append(
        f"--seed {printer.done[0].seed}" if float(given.get("temperature", 1)) else "greedy"
    )
    if cut := [sample for sample in printer.done if sample.ended == "length"]:
        facts.append(f"cut at --max-tokens {len(cut[0].tokens)}")
    say(f"[{', '.join(facts)}]")


class _Printer:
    """Prints each sample as it grows, or as JSON once it has ended."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._shown: int | None = None  # characters of the sample under way
        self.done: list[Any] = []
        self.started = 0.0

    def __call__(self, sample: Any) -> None:
        self.started = self.started or time.perf_counter()
        if not self._as_json:
            if self._shown is None:
                self._write(_BETWEEN_SAMPLES + sample.opening if self.done else sample.opening)
            self._write(sample.text[self._shown :] + ("\n" if sample.ended else ""))
            self._shown = None if sample.ended else len(sample.text)
        elif sample.ended:
            result = {"text": sample.text, "tokens": sample.tokens, "ended": sample.ended}
            print(json.dumps({"prompt": sample.prompt_text, **result}), flush=True)
        if sample.ended:
            self.done.append(sample)

    @staticmethod
    def _write(text: str) -> None:
        """A model can write escape codes, which a terminal would obey. A pipe gets them exactly."""
        shown = printable(text, keep=_PART_OF_TEXT) if sys.stdout.isatty() else text
        print(shown, end="", flush=True)


def _parser(prog: str) -> Parser:
    parser = model_parser(prog, "Continue a text, or answer it.", _EXAMPLES)
    add = parser.add_argument
    add("--prompt", action="append", metavar="TEXT", help="may be repeated (none: a new document)")
    about = "reply to the prompt as the assistant (on for a run on conversations)"
    add("--chat", action=BooleanOptionalAction, help=about)
    add("--system", metavar="TEXT", help="the system message of a chat")
    add("--samples", metavar="N", help="for each prompt (1)")
    add("--max-tokens", metavar="N", help="new tokens at most (200)")
    add("--stop", action="append", metavar="TEXT", help="end there; may be repeated")
    add("--seq-len", metavar="N", help="tokens that the model sees (as in training)")
    add("--batch-size", metavar="N", help="samples made at once (16)")
    add("--json", action="store_true", help="print one object a line, for each sample")
    add = parser.add_argument_group("sampling, in the order applied").add_argument
    add("--temperature", metavar="T", help="0 is greedy (0.8)")
    add("--top-k", metavar="K", help="keep the K likeliest tokens")
    add("--top-p", metavar="P", help="keep the fewest that add up to P")
    add("--min-p", metavar="P", help="drop any below P x the likeliest")
    add("--seed", metavar="N", help="the same seed gives the same text (a random one)")
    return parser
