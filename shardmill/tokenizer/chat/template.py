"""Runs a Jinja chat template as transformers does, and traces which message wrote each part."""

import datetime
import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import ext, nodes, sandbox, visitor

from shardmill.errors import ShardmillError, StoredMessage, for_reader
from shardmill.tokenizer.chat.escapes import Escapes
from shardmill.tokenizer.conversation import Conversation, Message

_FIXED_DATE = datetime.datetime(2025, 1, 1)  # the real date would change the tokens from day to day
_TRACE = "the trace"  # a variable that no template can name


class RenderError(ShardmillError):
    """One conversation cannot be rendered, though others may be.

    `problem` is the message as skipped.jsonl stores it.
    """

    def __init__(self, problem: str) -> None:
        super().__init__(for_reader(problem))
        self.problem = problem if isinstance(problem, StoredMessage) else str(self)


class MessageSpan(NamedTuple):
    """A span of the text, and the index of the message that the template was writing, if any."""

    start: int
    stop: int
    message: int | None


@dataclass(frozen=True)
class Rendering:
    """The text that a template wrote for one conversation."""

    text: str
    turns: list[MessageSpan]  # all of the text, in order
    generated: list[MessageSpan]  # the {% generation %} blocks


class ChatTemplate:
    """A Jinja chat template, run in a sandbox."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], escapes: Escapes, location: str
    ) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        environment.filters.update(tojson=_to_json, _trace=_trace, _as_spelled=_as_spelled)
        environment.globals.update(raise_exception=_refuse, strftime_now=_FIXED_DATE.strftime)
        environment.globals |= {"tools": None, "documents": None, **variables}
        try:
            tree = environment.parse(source)
            tags = (node.name == "_generated" for node in tree.find_all(nodes.ExtensionAttribute))
            self.has_generation_tags = any(tags)
            tree = _Instrument(escapes).visit(tree).set_environment(environment)
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            problem = f"is not valid Jinja (line {error.lineno}: {error.message})"
            raise ShardmillError(f"{location} {problem}") from None

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> Rendering:
        trace, parts = _Trace(conversation.messages), []
        given = {"messages": conversation.messages, "add_generation_prompt": add_generation_prompt}
        try:
            for part in self._template.generate(conversation.variables | given | {_TRACE: trace}):
                parts.append(part)
                trace.position += len(part)
        except (RenderError, MemoryError):
            raise
        except Exception as error:  # a template is a program, and can raise anything
            problem = f"{type(error).__name__}: {error}"
            raise RenderError(f"the chat template fails ({problem})") from None
        return trace.finish("".join(parts))


class _Trace:
    """Follows a template through its loops, to know which message it is writing.

    The template calls `enter`, `iterate`, `assign`, `leave` and `generated` as it runs.
    """

    def __init__(self, messages: list[Message]) -> None:
        self.position = 0  # how many characters have been written
        self._messages = messages
        self._numbers = {id(message): number for number, message in enumerate(messages)}
        self._loops: list[int | None] = []  # the message that each open loop is at
        self._changes: list[tuple[int, int | None]] = [(0, None)]  # (position, new message)
        self._generation_blocks: list[tuple[int, str, int | None]] = []  # (position, text, message)

    def enter(self, _: None) -> None:
        self._loops.append(None)

    def iterate(self, item: Any) -> None:
        self._loops[-1] = self._numbers.get(id(item))
        self._record_change()

    def assign(self, item: Any) -> None:
        """Follow `set message = messages[i]`. In a loop over indices, the first such one counts."""
        if self._loops and self._loops[-1] is None:
            self.iterate(item)

    def leave(self, _: None) -> None:
        self._loops.pop()
        self._record_change()

    def generated(self, block: str) -> None:
        self._generation_blocks.append((self.position, block, self._changes[-1][1]))

    def finish(self, text: str) -> Rendering:
        changes = itertools.pairwise([*self._changes, (len(text), None)])
        turns = [MessageSpan(start, stop, message) for (start, message), (stop, _) in changes]
        generated, stop = [], 0
        for position, block, message in self._generation_blocks:
            # Inside a macro, the position is still that of the macro's call.
            if (start := text.find(block, max(position, stop))) < 0:
                raise RenderError("the chat template alters the text of a {% generation %} block")
            stop = start + len(block)
            generated.append(MessageSpan(start, stop, message))
        return Rendering(text, turns, generated)

    def _record_change(self) -> None:
        message = None
        for number in self._loops:
            if number is None:
                continue
            # An inner loop counts, since it may write a tool's result within a reply. But one that
            # is at another reply is only looking something up.
            if message is None or self._messages[number]["role"] != "assistant":
                message = number
        if len(self._changes) > 1 and self._changes[-1][0] == self.position:
            self._changes.pop()
        if self._changes[-1][1] != message:
            self._changes.append((self.position, message))


@jinja2.pass_context
def _trace(context: jinja2.runtime.Context, value: Any, event: str) -> None:
    getattr(context[_TRACE], event)(value)


def _as_spelled(text: Any, name: str, hidden: str) -> str:
    """Return the escape of a special token if `text` holds that, and else the token's name."""
    return hidden if isinstance(text, str) and hidden in text else name


class _Instrument(visitor.NodeTransformer):
    """Rewrites a template to report to the trace, without changing the text that it writes."""

    def __init__(self, escapes: Escapes) -> None:
        self._escapes = escapes

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self.generic_visit(node)
        node.body.insert(0, _report("iterate", node, node.target))
        return [_report("enter", node), node, _report("leave", node)]

    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:
        self.generic_visit(node)
        is_item = isinstance(node.node, nodes.Getitem)
        return [node, _report("assign", node, node.target)] if is_item else [node]

    # A template may search a message for a special token, as in content.split('</think>').
    # The message has an escape there, so the next three methods make it search for that.

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        if node.ops[0].op in ("in", "notin"):
            node.expr = self._search_term(node.expr, node.ops[0].expr)
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        if node.args and isinstance(node.node, nodes.Getattr):
            node.args[0] = self._search_term(node.args[0], node.node.node)
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.args and node.node and node.name == "replace":
            node.args[0] = self._search_term(node.args[0], node.node)
        return node

    def _search_term(self, name: nodes.Expr, text: nodes.Expr) -> nodes.Expr:
        if not isinstance(name, nodes.Const):
            return name
        hidden = self._escapes.hide(name.value)
        return name if hidden == name.value else _filter(text, "_as_spelled", name.value, hidden)


def _report(event: str, beside: nodes.Node, target: nodes.Node | None = None) -> nodes.Node:
    """Build a statement that calls the trace's method `event` with the variable `target`."""
    value = nodes.Name(target.name, "load") if isinstance(target, nodes.Name) else nodes.Const(None)
    return nodes.ExprStmt(_filter(value, "_trace", event)).set_lineno(beside.lineno)


def _filter(value: nodes.Expr, name: str, *arguments: str) -> nodes.Filter:
    return nodes.Filter(value, name, [nodes.Const(text) for text in arguments], [], None, None)


class _GenerationTag(ext.Extension):
    """Implements transformers' {% generation %} block, which marks the text to train on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_generated"), [], [], body).set_lineno(line)

    @jinja2.pass_context
    def _generated(self, context: jinja2.runtime.Context, caller: Callable[[], str]) -> str:
        context[_TRACE].generated(block := caller())
        return block


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replace Jinja's `tojson`, which escapes HTML, as transformers does."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise RenderError(f"the chat template says: {message}")
