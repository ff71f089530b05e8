"""The edge of the Python API: a call's keywords, its errors, and the facts that it returns."""

import functools
import inspect
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import Field, dataclass, fields
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, get_args, get_origin, overload

from shardmill.errors import ShardmillError, Spelling, call_spelling, current_spelling
from shardmill.options import REQUIRED, Options, about, type_of
from shardmill.urls import fault_of, is_url, redact_error

P = ParamSpec("P")
T = TypeVar("T")

_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_SERVERS = ("HF_ENDPOINT", "AWS_ENDPOINT_URL", *_PROXIES, *map(str.upper, _PROXIES))


@dataclass(frozen=True)
class Facts(dict[str, Any]):
    """What an operation found. It is also the dict that `--json` prints.

    So `facts.tokens` is `facts["tokens"]`. The dict leaves out a field whose default is None while
    it has no value, and a field with `repr=False`, which only a printer needs.
    """

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            is_unset = value is None and declared.default is None
            if declared.repr and not is_unset:
                self[declared.name] = value


def public_call(**renamed: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a function of the API, so that no exception leaves it with a URL's secrets.

    `renamed` says what its messages call a setting that is not one of its own keywords, as in
    `tokenizer="shardmill.open's tokenizer"`. Where public calls nest, the outermost decides.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if current_spelling():
                return function(*args, **kwargs)
            try:
                with call_spelling(Spelling(renamed=renamed)):
                    check_servers()
                    return function(*args, **kwargs)
            except Exception as error:
                redact_error(error)
                raise

        return call

    return decorate


def public_generator(groups: Iterator[Iterable[T]], **renamed: str) -> Iterator[T]:
    """Yield the items of each group, and make fetching a group a public call.

    A generator runs after its own call has returned, so `public_call` on that call is not enough.
    """
    next_group = public_call(**renamed)(lambda: next(groups, None))
    while (group := next_group()) is not None:
        yield from group


class _Operation(Protocol):
    """Tells type checkers that a generator's items come back as a list."""

    @overload
    def __call__(self, function: Callable[..., Iterator[T]]) -> Callable[..., list[T]]: ...
    @overload
    def __call__(self, function: Callable[..., T]) -> Callable[..., T]: ...


def operation(options: type[Options]) -> _Operation:
    """Turn a function or method of one `options` argument into a public call with their keywords.

    The call's signature and the "Args" of its docstring follow from the options. A generator's
    items are returned as a list. A command calls the function itself, as `with_options`.
    """
    borrowed = {name: f"{command}'s {name}" for name, command in options.borrowed.items()}
    declared = [each for each in options.declared().values() if about(each).only != "command"]

    def decorate(function: Callable[..., Any]) -> Any:
        leading = list(inspect.signature(function).parameters.values())[:-1]  # a method's self
        signature = inspect.Signature([*leading, *map(_parameter, declared)])

        @public_call(**borrowed)
        def call(*args: Any, **keywords: Any) -> Any:
            known = {name: keywords[name] for name in keywords if name in signature.parameters}
            try:
                signature.bind(*args, **known)  # `from_keywords` suggests a name for the others
            except TypeError as error:
                raise TypeError(f"{function.__name__}(): {error}") from None
            own, given = args[: len(leading)], args[len(leading) :]
            result = function(*own, options.from_keywords(keywords, *given))
            return list(result) if isinstance(result, Iterator) else result

        public: Any = functools.update_wrapper(call, function)
        public.with_options = function
        public.__signature__ = signature
        public.__doc__ = _with_arguments(inspect.getdoc(function) or "", declared)
        return public

    return decorate


def _parameter(declared: Field[Any]) -> inspect.Parameter:
    kinds = inspect.Parameter
    kind = kinds.KEYWORD_ONLY if declared.kw_only else kinds.POSITIONAL_OR_KEYWORD
    default = kinds.empty if declared.default is REQUIRED else declared.default
    return inspect.Parameter(declared.name, kind, default=default)


def _with_arguments(docstring: str, declared: list[Field[Any]]) -> str:
    """Insert each option's help into a docstring, before its example."""
    text, prompt, example = docstring.partition(">>> ")
    indents: dict[str, Any] = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
    lines = [textwrap.fill(_argument_help(each), 92, **indents) for each in declared]
    return "\n".join([text.rstrip(), "", "Args:", *lines, "", prompt + example]).rstrip()


def _argument_help(declared: Field[Any]) -> str:
    text, kind = f"{declared.name}: {about(declared).help}", type_of(declared)
    if get_origin(kind) is Literal:
        text += f" [{', '.join(map(repr, get_args(kind)))}]"
    return text


def check_servers() -> None:
    """Refuse an endpoint or a proxy in the environment, if its password would be misread.

    Libraries take part of such a password for the port, and print it, even as they are imported.
    """
    for name in _SERVERS:
        value = os.environ.get(name, "")
        if "@" in value and (fault := fault_of(value if is_url(value) else f"http://{value}")):
            raise ShardmillError(f"{name}: {fault}")
