"""The options of `shardmill prep` and `shardmill.prepare`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from shardmill.checks import as_function, as_path, as_token, wrong_value
from shardmill.errors import SettingError, named
from shardmill.ops.prepare.recipes import DEFAULT_VERSION, RECIPES
from shardmill.option_groups import (
    IGNORE_SPLITS_HELP,
    TOKENIZER_HELP,
    InputOptions,
    TokenizingOptions,
)
from shardmill.options import argument, option


class PathList(list[str]):
    """A command's sources. They are paths or a recipe's name, even if they look like texts."""


def _as_field(setting: str, value: Any) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable()):
        raise wrong_value(setting, value, "a field's name")
    return value


@dataclass(frozen=True)
class PrepareOptions(InputOptions, TokenizingOptions):
    """Tokenize text into llm.c-format shards. After an interruption, the same command resumes."""

    usage = "(SOURCE... | RECIPE) [options]"
    examples = (
        "shardmill prep corpus/ --tokenizer llama",
        r"shardmill prep 'code/*.parquet' --template '// File: {file}\n{code}'",
        "shardmill prep crawl/ --columns url meta.date --split-by url",
        "shardmill prep fineweb-edu --max-tokens 1B",
    )

    source: Any = argument(
        "a file, a folder, a glob, an https:// or s3:// URL, or hf:org/name[:config[:split]]; "
        f"or one recipe: {', '.join(RECIPES)}",
        several="words",
        from_flag=PathList,
    )

    out: str | None = option(
        None,
        "a folder or an s3:// URL (default: a folder in shards/)",
        by_position=True,
        group="output",
        metavar="DIR",
        check=as_path,
    )
    tokenizer: Any = option("gpt2", TOKENIZER_HELP, by_position=True, group="output")
    delimiter: str | int | None = option(
        None,
        "the name or id of the token before each document",
        group="output",
        metavar="TOKEN",
        check=as_token,
    )
    shard_size: int | None = option(None, "tokens in a shard (default: 100M)", group="output")
    max_tokens: int | None = option(
        None, "stop at the last document that fits in this many tokens", group="output"
    )
    val_fraction: float | None = option(
        None,
        "hold out this share of the documents, chosen by a hash of their text "
        "(default: 0.01, unless the input has a val split)",
        group="output",
        allow_zero=True,
        below=1,
    )
    val_tokens: int | None = option(
        None, "hold out the first N tokens instead, as llm.c does", group="output", allow_zero=True
    )
    split_by: str | None = option(
        None,
        "choose val by a hash of this field, such as url, instead of the text",
        group="output",
        metavar="FIELD",
        check=_as_field,
    )
    columns: tuple[str, ...] = option(
        (),
        "keep these fields beside the shards, as Parquet, such as url or meta.date",
        group="output",
        metavar="FIELD",
        check=_as_field,
    )

    ignore_splits: bool = option(False, IGNORE_SPLITS_HELP, group="input")
    where: str | None = option(
        None,
        """keep only the rows that meet a condition, such as 'score >= 0.8 and lang == "en"'""",
        group="input",
        metavar="CONDITION",
    )
    filter: Callable[[Any], Any] | None = option(
        None,
        "a function that gets each row, and returns True to keep it, or else False or "
        '(False, "reason"). A bare string, or a document of a text file, comes as {"text": ...}',
        only="python",
        check=as_function,
    )
    chat: bool = option(False, "read conversations, and train on the replies only", group="input")
    chat_template: str | None = option(
        None, "a Jinja template for conversations", group="input", metavar="FILE", check=as_path
    )

    input: str | None = option(
        None,
        "read the recipe's files from here, with no download",
        group="recipes",
        metavar="PATH",
        check=as_path,
    )
    version: Literal["10B", "100B", "350B"] | None = option(
        None, f"which sample of FineWeb (default: {DEFAULT_VERSION})", group="recipes"
    )

    def check_conflicts(self) -> None:
        for other in ("val_fraction", "split_by"):
            if self.val_tokens is not None and getattr(self, other) is not None:
                raise SettingError(
                    f"{named('val_tokens')} is not allowed with {named(other)}: give one",
                    "val_tokens",
                )
