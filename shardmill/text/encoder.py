"""Turn documents into tokens, and give conversations their loss mask."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from shardmill.checks import as_local_path
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.tokenizer import TokenBatch, Tokenizer

if TYPE_CHECKING:  # it imports jinja2, which plain text does not need
    from shardmill.tokenizer.chat import ChatEncoder


class EncodedDocuments(NamedTuple):
    """The tokens of some documents, and the conversations among them that could not be used."""

    tokens: TokenBatch  # the usable documents, each with the delimiter first
    refused: dict[int, str]  # from the index of each unusable one to what is wrong with it


@dataclass(frozen=True)
class DocumentEncoder:
    """Encodes plain texts, or conversations if it has a `chat` encoder."""

    tokenizer: Tokenizer
    chat: "ChatEncoder | None" = None

    @classmethod
    def of(cls, tokenizer: Tokenizer, *, chat: bool, template_name: str | None = None) -> Self:
        """Return an encoder that uses the tokenizer as it is. `template_name` is for messages."""
        if not chat:
            return cls(tokenizer)
        from shardmill.tokenizer.chat import ChatEncoder

        return cls(tokenizer, ChatEncoder(tokenizer, template_name))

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
        encoder = cls.of(tokenizer, chat=chat, template_name=template_name)
        if encoder.chat is None:
            return encoder

        bos, template_name = encoder.chat.bos, encoder.chat.description
        if bos is not None and bos != tokenizer.delimiter:
            if is_delimiter_given:
                raise ShardmillError(
                    f"{template_name} begins with its own BOS, {tokenizer.decode([bos])}, and "
                    f"nothing may go before that: leave out {named('delimiter')}"
                )
            encoder = cls.of(tokenizer.with_delimiter(bos), chat=True, template_name=template_name)
        assert encoder.chat is not None
        encoder.chat.check_trains_stop()
        return encoder

    def encode(self, texts: Sequence[str], counts: Counter[str] | None = None) -> EncodedDocuments:
        """Encode documents as the readers give them. `counts` gets the chats that have no target.

        This raises `LossError` if the tokenizer loses part of a text. A conversation that the chat
        template rejects is only reported, because the caller knows its place and may skip it.
        """
        if self.chat is None:
            return EncodedDocuments(self.tokenizer.encode_documents(texts), refused={})
        tokens, refused = self.chat.encode(texts, counts)
        return EncodedDocuments(tokens, refused)


def _read_template(path: str) -> str:
    setting = "chat_template"
    if "{{" in path or "{%" in path:
        raise SettingError(f"{named(setting)} names a file: save the template in one", setting)
    try:
        return Path(as_local_path(setting, path)).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ShardmillError(f"{named(setting, path)} is not UTF-8 text") from None
