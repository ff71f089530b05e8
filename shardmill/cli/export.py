"""`shardmill export`."""

from argparse import BooleanOptionalAction
from collections.abc import Sequence

from shardmill.cli.generate import model_parser
from shardmill.console import say


def main(prog: str, arguments: Sequence[str]) -> None:
    about = (
        "Write a model and its tokenizer as a folder that transformers loads, with no remote code."
    )
    add = (parser := model_parser(prog, about, runs=False)).add_argument
    add("folder", metavar="DIR", help="a new folder, or an earlier export to replace")
    add("--dtype", metavar="fp32|bf16|fp16", help="of the weights (fp32)")
    about = "add the default chat template, if there is no other (on for a run on conversations)"
    add("--chat", action=BooleanOptionalAction, help=about)
    given = vars(parser.parse_args(arguments))

    from shardmill.runs.run import Run

    folder = Run(given.pop("model")).export(**given)
    say(f'load it with transformers.AutoModelForCausalLM.from_pretrained("{folder}")')
