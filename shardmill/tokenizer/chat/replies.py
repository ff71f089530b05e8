r"""Finds the assistant's replies in a rendered conversation. They are what the model is trained on.

With ChatML, an assistant's *turn* has these parts, and the reply is the words and the closing:

    <|im_start|>assistant\n    Hello!    <|im_end|>    \n
    header                     words     closing       tail

The header is what the template writes as its generation prompt. A *marker* is a special or added
token, such as <|im_end|>.
"""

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
_DROPS_A_REPLY = "the chat template drops or repeats one of the assistant's messages"
_EXCHANGES = [
    {"role": role, "content": f"Probe{number}x"}
    for number, role in enumerate(["user", "assistant"] * 2)
]
_PROBES = [_EXCHANGES, [{"role": "system", "content": "Probe"}, *_EXCHANGES], _EXCHANGES[2:]]


class ReplyFinder:
    """Finds the replies that one template writes, with a fixed number of renderings for each.

    If the template has {% generation %} blocks, those are the replies. Otherwise a reply is what it
    writes in an assistant's turn, from after the generation prompt up to and including the stop
    token.

    Attributes:
        opening: What the template writes before a conversation's first words.
        end_of_turn: The stop token, or the text that serves as one. It may be empty.
        closing: What follows a reply's words, up to and including the stop token.
        trains_stop: Whether a conversation's last reply has a stop token that is trained on.
    """

    def __init__(self, template: ChatTemplate, markers: Iterable[str], eos: str | None) -> None:
        self._template, self._eos = template, eos
        self._marker = re.compile(any_of(name for name in markers if not name.isspace()))
        errors = []
        for takes_parts in (False, True):  # whether content must be a list of parts
            self._takes_parts = takes_parts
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
        """Return the ranges of the text to train on, in order."""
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
        """Render a probe conversation, and see what the template puts around its words."""
        rendering = self.render(Conversation(messages))
        text, turns = rendering.text, _turns_by_message(rendering)
        replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        words = {n: messages[n]["content"] for n in replies}
        if any(text.count(words[n]) != 1 for n in replies):
            raise RenderError(_DROPS_A_REPLY)
        turn = {n: "".join(text[a:b] for a, b in turns.get(n, [])) for n in replies}
        # The trace can be trusted if each reply's turn has that reply's words and no others.
        self._is_traced = all(turn[n].count("Probe") == 1 and words[n] in turn[n] for n in replies)
        self.opening = text.partition("Probe")[0]
        first = replies[0]
        before, _, after = text.partition(words[first])
        ending = text.partition(messages[-1]["content"])[2]

        lead = turn[first].partition(words[first])[0] if self._is_traced else ""
        self._learn_header(Conversation(messages[:first]), before, lead)
        suffixes = [turn[n].partition(words[n])[2] for n in replies]
        self._learn_closing(suffixes if self._is_traced else [ending], ending)
        # Some formats have no token to end a reply but the one that opens the next turn.
        stop = self.closing if self.closing.strip() else after[: self._past_stop(after, 0)]
        markers = self._marker.findall(stop)
        self.end_of_turn = markers[-1] if markers else stop.strip() or stop

        spans = self.find(Conversation(messages), rendering)
        self.trains_stop = bool(spans and text[len(text) - len(ending) : spans[-1][1]].strip())

    def _learn_header(self, question: Conversation, before: str, lead: str) -> None:
        """Find a reply's header, and its *cue*: all between the user's words and the reply.

        `before` is the text up to the reply's words. `lead` is the part of that in its own turn.
        """
        prompt = self.render(question, add_generation_prompt=True).text
        self._has_prompt = prompt != self.render(question).text
        if not self._has_prompt:  # then all before the reply's words or reasoning is the header
            prompt = before.removesuffix("<think></think>")
        words = question.messages[-1]["content"]
        prompt, before = (text.rpartition(words)[2] for text in (prompt, before))
        self._cue = os.path.commonprefix([prompt, before])  # noqa: RUF071
        history = before.removesuffix(lead)
        self._header = prompt.removeprefix(history) if prompt.startswith(history) else lead

    def _learn_closing(self, suffixes: list[str], ending: str) -> None:
        """Split what follows each reply's words in its turn into a closing and a tail.

        `ending` is all of the text after the last reply's words.
        """
        # If several markers follow a reply, the stop is the EOS, or else what ends the user's turn.
        self._likely_stops = [self._eos, *self._marker.findall(self._cue)[:1]]
        first = self._closing(suffixes[0])
        self._closes_turn = bool(self._marker.search(first))  # the stop is in the reply's own turn
        closings = [
            first if self._closes_turn and suffix.startswith(first) else self._closing(suffix)
            for suffix in suffixes
        ]
        tails = (suffix[len(closing) :] for suffix, closing in zip(suffixes, closings, strict=True))
        self._tails = sorted(tails, key=len, reverse=True)
        self.closing = closings[-1] if closings[-1].strip() else self._closing(ending)
        # A closing that is only white space is the last resort, after any marker.
        patterns = [re.escape(self.closing), rf"\s*(?:{self._marker.pattern})"]
        self._stop = re.compile("|".join(patterns if self.closing.strip() else patterns[::-1]))

    def _closing(self, suffix: str) -> str:
        """Return the start of `suffix`, which follows a reply's words, through the stop token."""
        found = list(self._marker.finditer(suffix))
        if not found:
            return suffix.rstrip() or suffix
        for name in self._likely_stops:
            if likely := next((match for match in found if match[0] == name), None):
                return suffix[: likely.end()]
        stop = found[0].end()
        for match in found[1:]:  # take adjacent markers too, unless they open a turn
            if match.start() == stop and match[0] not in self.opening:
                stop = match.end()
        return suffix[:stop]

    def _past_stop(self, text: str, position: int) -> int:
        """Return the position after a stop token that begins at `position`, or else `position`."""
        match = self._stop.match(text, position)
        return match.end() if match else position

    def _by_turns(
        self, conversation: Conversation, text: str, turns: dict[int, list[TextRange]]
    ) -> list[tuple[int, TextRange]]:
        """Find each reply in its traced turn. Return (message, range) pairs."""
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
        """Return the generation prompt for one reply, or "" if it does not extend `history`."""
        if not self._has_prompt:
            return ""
        try:
            before = replace(conversation, messages=conversation.messages[:number])
            prompt = self.render(before, add_generation_prompt=True).text
        except RenderError:
            return ""
        return prompt[len(history) :] if prompt.startswith(history) else ""

    def _end(self, text: str, start: int, stop: int) -> int:
        """Return where a reply ends, given its turn: after the stop token, and before the tail."""
        if not self._closes_turn and (end := self._past_stop(text, stop)) > stop:
            return end
        return stop - next((len(t) for t in self._tails if text.endswith(t, start, stop)), 0)

    def _by_marks(
        self, conversation: Conversation, text: str, replies: list[int]
    ) -> list[tuple[int, TextRange]]:
        """Find the replies where the trace fails, as for a template that builds text in a macro.

        The template is run again with marks around each reply's words. The result is used only if
        the marks change nothing else.
        """
        for trim in (False, True):
            messages = [_marked(message, trim) for message in conversation.messages]
            marked = self.render(replace(conversation, messages=messages)).text
            parts = marked.split(_CLOSE)[:-1]
            if len(parts) == len(replies) and marked.replace(_OPEN, "").replace(_CLOSE, "") == text:
                break
        else:
            raise RenderError(_DROPS_A_REPLY)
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
        """Return the end of a reply's tool calls: the next stop token, if that is its own."""
        stop = text.find(self.end_of_turn, start) if self.end_of_turn.strip() else -1
        following = conversation.messages[number + 1 :]
        next_words = str(following[0].get("content", "")).strip() if following else ""
        if stop < 0 or (next_words and text.endswith(next_words, start, stop)):
            raise RenderError(f"the chat template hides where message {number + 1} ends")
        return stop + len(self.end_of_turn)


def _tagged(rendering: Rendering, replies: list[int], masked: set[int]) -> list[TextRange]:
    """Return the {% generation %} blocks, without those of the `masked` replies."""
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
    """Skip as much of `header` as the turn has. An earlier reply may lack the header's <think>."""
    for piece in _PIECE.findall(header):
        space = None if piece.isspace() else _SPACE.match(text, start, stop)
        at = space.end() if space else start
        if text.startswith(piece, at, stop):
            start = at + len(piece)
        elif space:
            break
    return start


def _marked(message: Message, trim: bool) -> Message:
    """Put marks around an assistant's words. With `trim`, they go inside any white space."""
    if message["role"] != "assistant":
        return message
    content = str(message.get("content", ""))
    words = content.strip() if trim else content
    return message | {"content": content.replace(words, _OPEN + words + _CLOSE, 1)}
