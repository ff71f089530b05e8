"""The flags that generate and evaluate share."""

from shardmill.console import Parser

MODEL_HELP = "a run or one of its checkpoints, a transformers folder, or a Hub name such as gpt2"


def add_machine_flags(parser: Parser) -> None:
    group = parser.add_argument_group("machine")
    group.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="where to run (auto)"
    )
    group.add_argument(
        "--precision",
        choices=("auto", "fp32", "bf16", "fp16"),
        default="auto",
        help="of matrix products (auto: fp32 on a CPU, 16 bits with CUDA)",
    )
