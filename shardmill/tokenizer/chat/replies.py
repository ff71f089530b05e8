"""Where the replies lie in a rendered conversation: the text that the model must write."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from shardmill.tokenizer.chat.escapes import any_of
from shardmill.tokenizer.chat.inputs import with_parts
from shardmill.tokenizer.chat.template import ChatTemplate, RenderError, Rendering
from shardmill.tokenizer.conversation import Conversation, Message

TextRange = tuple[int, int]  # start and stop

MARKS = _OPEN, _CLOSE = "\ufdd1", "\ufdd2"  # noncharacters, which Unicode sets aside for such use

_PIECE = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)
_SPACE = re.compile(r"\s*")
_DROPS = "the chat template drops or repeats one of the assistant's messages"
_EXCHANGES = [
    {"role": role, "content": f"Probe{number}x"}
    for number, role in enumerate(["user", "assistant"] * 2)
]
_PROBES = [_EXCHANGES, [{"role": "system", "content": "Probe"}, *_EXCHANGES], _EXCHANGES[2:]]


class ReplyFinder:
    """Finds the replies that one template writes, in a fixed number of renderings.

    They are the {% generation %} blocks, where there are any. Otherwise a reply is what the
    template writes in an assistant's turn, from the generation prompt to the stop token.

    Attributes:
        opening: What the template writes before a conversation's first words.
        end_of_turn: The stop token, or the text that stands for one. It may be empty.
        closing: All that follows a reply's words, up to and with that token.
        trains_stop: Whether a conversation's last reply has a stop token that is trained on.
    """

    def __init__(self, template: ChatTemplate, markers: Iterable[str], eos: str | None) -> None:
        self._template, self._eos = template, eos
        self._marker = re.compile(any_of(name for name in markers if not name.isspace()))
        errors = []
        for self._takes_parts in (False, True):
            for messages in _PROBES:
                try:
                    return self._learn(messages)
                except RenderError as error:
                    errors.append(error)
        raise errors[0]

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> Rendering:
        conversation = with_parts(conversation) if self._takes_parts else conversation
        return self._template.render(conversation, add_generation_prompt)

    def find(self, conversation: Conversation, rendering: Rendering) -> list[TextRange]:
        """What is trained on, in order."""
        messages = conversation.messages
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        masked = {number for number in replies if messages[number].get("weight") == 0}
        if self._template.has_generation_tags:
            return _tagged(rendering, replies, masked)
        turns = _turns_by_message(rendering)
        if self._is_traced and all(number in turns for number in replies):
            found = self._by_turns(conversation, rendering.text, {n: turns[n] for n in replies})
        else:
            found = self._by_marks(conversation, rendering.text, replies)
        return sorted(span for number, span in found if number not in masked)

    def _learn(self, messages: list[Message]) -> None:
        """See what the template puts around the words of a conversation that we know."""
        rendering = self.render(Conversation(messages))
        text, turns = rendering.text, _turns_by_message(rendering)
        if any(text.count(m["content"]) != 1 for m in messages if m["role"] == "assistant"):
            raise RenderError(_DROPS)
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        own = {n: "".join(text[a:b] for a, b in turns.get(n, [])) for n in replies}
        self._is_traced = all(
            own[n].count("Probe") == 1 and messages[n]["content"] in own[n] for n in replies
        )
        self.opening = text.partition("Probe")[0]
        before, _, after = text.partition(messages[replies[0]]["content"])
        ending = text.partition(messages[-1]["content"])[2]

        lead = own[replies[0]].partition(messages[replies[0]]["content"])[0]
        self._learn_header(Conversation(messages[: replies[0]]), before, lead * self._is_traced)
        # Of several tokens that close a reply, the stop is the EOS, or else what closes any turn.
        self._likely_stops = [self._eos, *self._marker.findall(self._cue)[:1]]

        suffixes = [own[n].partition(messages[n]["content"])[2] for n in replies]
        suffixes = suffixes if self._is_traced else [ending]
        first = self._closing(suffixes[0])
        self._closes_turn = bool(self._marker.search(first))
        closings = [
            first if self._closes_turn and suffix.startswith(first) else self._closing(suffix)
            for suffix in suffixes
        ]
        tails = (suffix[len(closing) :] for suffix, closing in zip(suffixes, closings, strict=True))
        self._tails = sorted(tails, key=len, reverse=True)
        self.closing = closings[-1] if closings[-1].strip() else self._closing(ending)
        known = [re.escape(self.closing)] * bool(self.closing.strip())
        self._next = re.compile(
            "|".join([*known, rf"\s*(?:{self._marker.pattern})", re.escape(self.closing)])
        )
        # Some formats have no token to end a reply but the one that opens the next turn.
        stop = self.closing if self.closing.strip() else after[: self._past_stop(after, 0)]
        self.end_of_turn = (self._marker.findall(stop) or [stop.strip() or stop])[-1]

        spans = self.find(Conversation(messages), rendering)
        self.trains_stop = bool(spans and text[len(text) - len(ending) : spans[-1][1]].strip())

    def _learn_header(self, question: Conversation, before: str, lead: str) -> None:
        """`before` is the text up to the words of the reply, and ends with `lead`, in its turn."""
        prompt = self.render(question, True).text
        self._has_prompt = prompt != self.render(question).text
        # With no generation prompt to go by, all before a reply's words or reasoning is its header.
        prompt = prompt if self._has_prompt else before.removesuffix("<think></think>")
        words = question.messages[-1]["content"]
        prompt, before = (text.rpartition(words)[2] for text in (prompt, before))
        self._cue = os.path.commonprefix([prompt, before])  # noqa: RUF071
        history = before.removesuffix(lead)
        self._header = prompt.removeprefix(history) if prompt.startswith(history) else lead

    def _closing(self, suffix: str) -> str:
        """Of what follows a reply's words, the part up to and with the stop token."""
        found = list(self._marker.finditer(suffix))
        if not found:
            return suffix.rstrip() or suffix
        for name in self._likely_stops:
            if likely := next((match for match in found if match[0] == name), None):
                return suffix[: likely.end()]
        stop = found[0].end()
        for match in found[1:]:
            if match.start() == stop and match[0] not in self.opening:
                stop = match.end()
        return suffix[:stop]

    def _past_stop(self, text: str, position: int) -> int:
        match = self._next.match(text, position)
        return match.end() if match else position

    def _by_turns(
        self, conversation: Conversation, text: str, turns: dict[int, list[TextRange]]
    ) -> list[tuple[int, TextRange]]:
        found, headers = [], {}
        for number, ((start, stop), *rest) in turns.items():
            if number == 0:  # the template's own opening may lie in this turn
                header, at = self._header, text.find(self._header.strip(), start, stop)
                start = max(start, at)
            else:
                # The prompt may depend on the row's settings, and on whether a tool spoke last.
                after_tool = conversation.messages[number - 1]["role"] == "tool"
                if after_tool not in headers:
                    headers[after_tool] = self._header_of(conversation, number, text[:start])
                header = headers[after_tool] or headers.get(False) or self._header
            spans = [(_past_header(text, start, stop, header), stop), *rest]
            found += [(number, (start, self._end(text, start, stop))) for start, stop in spans]
        return found

    def _header_of(self, conversation: Conversation, number: int, history: str) -> str:
        """The generation prompt for one reply, or nothing if the history then reads otherwise."""
        if not self._has_prompt:
            return ""
        try:
            before = replace(conversation, messages=conversation.messages[:number])
            prompt = self.render(before, True).text
        except RenderError:
            return ""
        return prompt[len(history) :] if prompt.startswith(history) else ""

    def _end(self, text: str, start: int, stop: int) -> int:
        if not self._closes_turn and (end := self._past_stop(text, stop)) > stop:
            return end
        return stop - next((len(t) for t in self._tails if text.endswith(t, start, stop)), 0)

    def _by_marks(
        self, conversation: Conversation, text: str, replies: list[int]
    ) -> list[tuple[int, TextRange]]:
        """For a template that the trace cannot follow, such as one that builds its text in a macro.

        It is run again with marks around each reply's words, which counts if nothing else changes.
        """
        for trim in (False, True):
            messages = [_marked(message, trim) for message in conversation.messages]
            marked = self.render(replace(conversation, messages=messages)).text
            parts = marked.split(_CLOSE)[:-1]
            if len(parts) == len(replies) and marked.replace(_OPEN, "").replace(_CLOSE, "") == text:
                break
        else:
            raise RenderError(_DROPS)
        found, position = [], 0
        for number, part in zip(replies, parts, strict=True):
            # The opening mark is lost with any reasoning that the template cuts out.
            before, is_open, words = part.partition(_OPEN)
            cue = before.rfind(self._cue) if self._cue else -1
            if cue < 0 and not is_open:
                raise RenderError(f"the chat template hides where message {number + 1} begins")
            start = position + (len(before) if cue < 0 else cue + len(self._cue))
            position += len(before) + len(words)
            if conversation.messages[number].get("tool_calls"):
                stop = self._past_calls(conversation, number, text, position)
            else:
                stop = self._past_stop(text, position)
            found.append((number, (start, stop)))
        return found

    def _past_calls(self, conversation: Conversation, number: int, text: str, start: int) -> int:
        """Calls follow a reply's words up to the stop token, unless that is another message's."""
        stop = text.find(self.end_of_turn, start) if self.end_of_turn.strip() else -1
        after = [
            str(m.get("content", "")).strip()
            for m in conversation.messages[number + 1 : number + 2]
        ]
        if stop < 0 or any(words and text.endswith(words, start, stop) for words in after):
            raise RenderError(f"the chat template hides where message {number + 1} ends")
        return stop + len(self.end_of_turn)


def _tagged(rendering: Rendering, replies: list[int], masked: set[int]) -> list[TextRange]:
    blocks = rendering.generated
    owners = [block.message for block in blocks]
    if masked and all(owner is None for owner in owners):
        if len(blocks) != len(replies):
            raise RenderError("the chat template hides which text a reply of weight 0 has")
        owners = list(replies)
    kept, last = [], None
    for (start, stop, _), owner in zip(blocks, owners, strict=True):
        last = last if owner is None else owner  # a block after the loop ends the last reply
        if last not in masked:
            kept.append((start, stop))
    return kept


def _turns_by_message(rendering: Rendering) -> dict[int, list[TextRange]]:
    turns = defaultdict(list)
    for start, stop, message in rendering.turns:
        if message is not None and rendering.text[start:stop].strip():
            turns[message].append((start, stop))
    return turns


def _past_header(text: str, start: int, stop: int, header: str) -> int:
    """Where a turn parts from the generation prompt, whose <think> an earlier reply may lack."""
    for piece in _PIECE.findall(header):
        space = None if piece.isspace() else _SPACE.match(text, start, stop)
        if text.startswith(piece, at := space.end() if space else start, stop):
            start = at + len(piece)
        elif space:
            break
    return start


def _marked(message: Message, trim: bool) -> Message:
    """With marks around the assistant's words: with `trim`, inside any white space."""
    if message["role"] != "assistant":
        return message
    content = str(message.get("content", ""))
    words = content.strip() if trim else content
    return message | {"content": content.replace(words, _OPEN + words + _CLOSE, 1)}
