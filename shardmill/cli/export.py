"""python -m train.export"""

from collections.abc import Sequence
from pathlib import Path

from shardmill.cli.command import Parser
from shardmill.cli.model_flags import MODEL_HELP
from shardmill.io.console import byte_size, say


def main(prog: str, arguments: Sequence[str]) -> None:
    parser = Parser(
        "python -m train.export",
        "Write a model and its tokenizer as a folder that transformers loads, with no remote code.",
    )
    parser.add_argument("model", metavar="RUN", help=MODEL_HELP)
    parser.add_argument(
        "folder", metavar="DIR", type=Path, help="a new folder, or an earlier export to replace"
    )
    parser.add_argument(
        "--dtype", choices=("fp32", "bf16", "fp16"), default="fp32", help="of the weights (fp32)"
    )
    parser.add_argument(
        "--chat", action="store_true", help="add the default chat template, if there is no other"
    )
    args = parser.parse_args(arguments)

    from shardmill.model.export import export_model
    from shardmill.training.run import open_trained

    trained = open_trained(args.model)
    tokenizer = trained.need_tokenizer()
    kind = export_model(trained.model, tokenizer, args.folder, args.dtype, args.chat)
    size = byte_size((args.folder / "model.safetensors").stat().st_size)
    say(f"wrote {args.folder}: {kind}, {size} of {args.dtype} weights, and the tokenizer")
    say(f'load it with transformers.AutoModelForCausalLM.from_pretrained("{args.folder}")')
