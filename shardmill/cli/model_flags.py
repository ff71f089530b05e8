"""The flags that generate and evaluate share."""

from shardmill.cli.command import Parser

MODEL_HELP = "a run or one of its checkpoints, a transformers folder, or a Hub name such as gpt2"


def add_machine_flags(parser: Parser) -> None:
    group = parser.add_argument_group("machine")
    group.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="where to run (auto)"
    )
    group.add_argument(
        "--precision",
        choices=("fp32", "bf16", "fp16"),
        default="fp32",  # in bf16, GPT-2's logits near -100 would come in steps of 0.5
        help="of matrix products (fp32). 16 bits are faster on a GPU, but round the logits",
    )
