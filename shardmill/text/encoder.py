"""Turn documents into tokens, and give conversations their loss mask."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from shardmill.checks import as_local_path
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.tokenizer import TokenBatch, Tokenizer


class DocumentEncoder:
    """Encodes plain texts, or with `chat` conversations. `template_name` is for messages."""

    def __init__(
        self, tokenizer: Tokenizer, *, chat: bool, template_name: str | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.chat = None
        if chat:
            from shardmill.tokenizer.chat import ChatEncoder  # here, so plain text skips jinja2

            self.chat = ChatEncoder(tokenizer, template_name)

    @classmethod
    def for_shards(
        cls,
        tokenizer: Tokenizer,
        *,
        chat: bool,
        template_file: str | os.PathLike[str] | None,
        is_delimiter_given: bool,
    ) -> Self:
        """Return an encoder whose tokenizer is the one to store with new shards.

        That tokenizer holds the chat template, so that the template reaches a model trained on the
        shards. If the template begins with a BOS token, that token becomes the delimiter.
        """
        template_name = None
        if template_file:
            if not chat:
                raise ShardmillError(f"{named('chat_template')} goes with {named('chat', True)}")
            path = os.fspath(template_file)
            tokenizer = tokenizer.with_chat_template(_read_template(path))
            template_name = f"the chat template in {path}"
        encoder = cls(tokenizer, chat=chat, template_name=template_name)
        if encoder.chat is None:
            return encoder

        bos, template_name = encoder.chat.bos, encoder.chat.description
        if bos is not None and bos != tokenizer.delimiter:
            if is_delimiter_given:
                raise ShardmillError(
                    f"{template_name} begins with its own BOS, {tokenizer.decode([bos])}, and "
                    f"nothing may go before that: leave out {named('delimiter')}"
                )
            encoder = cls(tokenizer.with_delimiter(bos), chat=True, template_name=template_name)
        assert encoder.chat is not None
        encoder.chat.check_trains_stop()
        return encoder

    def encode(
        self, texts: Sequence[str], counts: Counter[str] | None = None
    ) -> tuple[TokenBatch, dict[int, str]]:
        """Return the tokens of the usable documents, and by index what is wrong with the others.

        A conversation that the chat template rejects is only reported, because the caller knows its
        place and may skip it. `counts` gets the conversations that have no target. This raises
        `LossError` if the tokenizer loses part of a text.
        """
        if self.chat is None:
            return self.tokenizer.encode_documents(texts), {}
        return self.chat.encode(texts, counts)


def _read_template(path: str) -> str:
    setting = "chat_template"
    if "{{" in path or "{%" in path:
        raise SettingError(f"{named(setting)} names a file: save the template in one", setting)
    try:
        return Path(as_local_path(setting, path)).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ShardmillError(f"{named(setting, path)} is not UTF-8 text") from None
