"""Watch a template write a hollow conversation, to learn whether it could write a real one otherwise.

Most only join texts, trim them, look for a tag in them, match a result to its call, and turn objects into JSON.
Then they write any conversation whose values have no such tag, and nothing to trim, as they wrote the hollow one.
Whatever else is done to a blank, however harmless, counts as prying, and such conversations are rendered one by one.
"""

import threading
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple

from jinja2 import nodes
from jinja2.runtime import Macro
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from streampack.objectives.chat.hollow import BLANK, TRACE, blank, call_ids, is_number_blank, is_sealed
from streampack.objectives.chat.messages import Message
from streampack.objectives.chat.template import Environment, Refused, Template, to_json

_KIND_TESTS = (
    *("defined", "undefined", "none", "true", "false", "callable"),
    *("string", "mapping", "iterable", "sequence", "number", "boolean", "integer", "float"),
)
_EQUALITY = ("eq", "equalto", "==", "ne", "!=")
# These take a collection apart or look at its outline. What they do to its items goes through the watcher again.
_COLLECTION_FILTERS = (
    *("length", "count", "first", "last", "list", "reverse", "items", "join"),
    *("map", "select", "reject", "selectattr", "rejectattr"),
)
_TRIMMING = ("strip", "lstrip", "rstrip", "trim")
_CUTTING = ("split", "rsplit", "replace")
_SEEKING = (*_CUTTING, "startswith", "endswith", "find", "count")
_DICT_METHODS = ("get", "items", "keys", "values")


class Prying(Exception):
    """What the template writes may depend on what a blank stands for."""


class AsJson(NamedTuple):
    """A further blank, for a hollow value as JSON."""

    hollow: Any
    write: Callable[[Any], str]


@dataclass
class Findings:
    num_blanks: int
    call_ids: list[str]
    text: str = ""
    trims: set[tuple[str, str | None]] = field(default_factory=set)  # each a method of `str`, and its characters
    sought: set[str] = field(default_factory=set)
    as_json: list[AsJson] = field(default_factory=list)  # numbered on from the conversation's own blanks


def _holds_blank(value: Any) -> bool:
    if isinstance(value, str):
        return TRACE.search(value) is not None
    if isinstance(value, dict):
        return any(map(_holds_blank, value.items()))
    if isinstance(value, Iterator):  # which looking would use up
        return True
    if isinstance(value, list | tuple | KeysView | ValuesView | ItemsView):
        return any(map(_holds_blank, value))
    return is_number_blank(value)


def _is_closed(value: Any) -> bool:
    """Whether even its length and its parts are unknown."""
    return _holds_blank(value) if isinstance(value, str | int) else is_sealed(value)


def _has_blank_keys(value: Any) -> bool:
    return isinstance(value, dict) and _holds_blank(list(value))


def _require(is_harmless: object) -> None:
    if not is_harmless:
        raise Prying


class _Exposer(NodeTransformer):
    """Jinja compiles these three to plain Python. Here they go through a filter first."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        left, right = node.expr, node.ops[0]
        is_against_zero = isinstance(right.expr, nodes.Const) and right.expr.value == 0
        if len(node.ops) > 1:
            node.expr = _through("_known", left)
            for operand in node.ops:
                operand.expr = _through("_known", operand.expr)
        elif isinstance(left, nodes.Filter) and left.name == "length" and is_against_zero:
            left.name = "_length"  # no blank stands for anything empty
        else:
            node.expr = _through("_compared", left, nodes.Const(right.op), right.expr)
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.arg, nodes.Slice):
            node.node = _through("_opened", node.node)
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through("_opened", node.iter)
        return node


def _through(name: str, value: Any, *more: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, list(more), [], None, None, lineno=value.lineno)


class _WatchedEnvironment(Environment):
    intercepted_binops = frozenset(("+", "-", "*", "/", "//", "**", "%"))
    intercepted_unops = frozenset("+-")
    findings = Findings(0, [])

    def __init__(self) -> None:
        super().__init__()
        self.filters = {name: _watched(name, own, self._check_filter) for name, own in self.filters.items()}
        self.tests = {name: _watched(name, own, self._check_test) for name, own in self.tests.items()}
        self.filters.update(_known=_known, _opened=_opened, _compared=self._compared, _length=len, tojson=self._to_json)

    def parsed(self, source: str) -> nodes.Template:
        tree = super().parsed(source)
        _Exposer().visit(tree).set_environment(self)
        return tree

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, dict) and attribute in _DICT_METHODS:
            _opened(obj)
        else:
            self._check_look_up(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._check_look_up(obj, argument)
        return super().getitem(obj, argument)

    def _check_look_up(self, obj: Any, key: Any) -> None:
        if _is_closed(obj):
            _require(isinstance(obj, str) and isinstance(_known(key), str) and not key.startswith("format"))
        elif _has_blank_keys(obj):
            _require(isinstance(key, str) and key in obj)
        else:
            _known(key)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        # Not for a text that is marked as safe, which escapes whatever is added to it.
        is_joining = operator == "+" and type(left) is type(right) and type(left) in (str, list)
        if not is_joining or is_sealed(left) or is_sealed(right):
            _known([left, right])
        return super().call_binop(context, operator, left, right)

    def call_unop(self, context: Any, operator: str, value: Any) -> Any:
        return super().call_unop(context, operator, _known(value))

    def call(self, context: Any, function: Any, /, *args: Any, **options: Any) -> Any:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        given = [value for key, value in options.items() if key not in ("_loop_vars", "_block_vars")]
        if isinstance(owner, str) and _holds_blank(owner):
            _require(not given)
            self._check_text(name, owner, args)
        elif isinstance(owner, dict) and name in _DICT_METHODS:
            if args:
                self._check_look_up(owner, args[0])
        elif function is Namespace:
            _known(args)
        elif not isinstance(function, Macro):
            _known([owner, args, given])
        return super().call(context, function, *args, **options)

    def _check_text(self, action: str, text: str, args: tuple[Any, ...]) -> None:
        _require(type(text) is str)
        if action in _TRIMMING:
            _require(not args or args[0] is None or args[0].isspace())
            self.findings.trims.add(("strip" if action == "trim" else action, args[0] if args else None))
        else:
            _require(action in _SEEKING and args)
            self._note_sought(args[0], text)
            # Where it is found depends on the lengths of the texts before it.
            is_by_place = action == "find" or (len(args) > 1 and action not in _CUTTING)
            _require(not is_by_place or args[0] not in text)

    def _note_sought(self, sought: Any, text: str) -> None:
        """No value will hold it. So it is found just where it is now, unless it could lie across a blank's edge."""
        _require(isinstance(_known(sought), str) and sought)
        around = BLANK.split(text)[::2]
        _require(not any(map(_holds_blank, around)) and text.count(sought) == sum(own.count(sought) for own in around))
        for cut in range(1, len(sought)):
            head, tail = sought[:cut], sought[cut:]
            _require(not any(before.endswith(head) for before in around[:-1]))
            _require(not any(after.startswith(tail) for after in around[1:]))
            _require(not any(map(tail.startswith, around[1:-1])))
        self.findings.sought.add(sought)

    def _check_filter(self, name: str, value: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if name in ("default", "d") or not _holds_blank([value, args, options]):
            return
        _known([args, options])
        if name in ("string", "safe") and isinstance(value, str | int):
            return
        if name == "dictsort":  # by its names, unless an argument says otherwise
            _require(not (args or options or _is_closed(value) or _has_blank_keys(value)))
        elif not isinstance(value, str):
            _require(name in _COLLECTION_FILTERS and not _is_closed(value))
        else:
            _require(name in ("trim", "replace") and not options)
            self._check_text(name, value, args)

    def _check_test(self, name: str, value: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if name in (*_EQUALITY, "in") and args:
            self._compared(value, name, args[0])
        elif name not in _KIND_TESTS or (name in ("integer", "float") and is_number_blank(value)):
            _known([value, args, options])

    def _compared(self, left: Any, operator: str, right: Any) -> Any:
        if operator in _EQUALITY and _holds_blank(left) != _holds_blank(right):
            hollow, other = (left, right) if _holds_blank(left) else (right, left)
            if other:
                _require(isinstance(hollow, str))
                self._note_sought(other, hollow)
        elif operator in ("in", "notin") and isinstance(right, str) and _holds_blank(right):
            self._note_sought(left, right)
        elif operator in ("in", "notin") and isinstance(right, dict):
            self._check_look_up(right, left)
        elif not (operator in _EQUALITY and left in self.findings.call_ids and right in self.findings.call_ids):
            _known([left, right])
        return left

    def _to_json(self, value: Any, *args: Any, **options: Any) -> str:
        _known([args, options])
        text = to_json(value, *args, **options)
        if not _holds_blank(value):
            return text
        _require(all(BLANK.fullmatch(own) or not _holds_blank(own) for own in _texts_in(value)))
        self.findings.as_json.append(AsJson(value, lambda real: to_json(real, *args, **options)))
        return blank(self.findings.num_blanks + len(self.findings.as_json) - 1)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple) and not is_sealed(value):
        for inner in value.items() if isinstance(value, dict) else value:
            yield from _texts_in(inner)


def _known(value: Any) -> Any:
    _require(not _holds_blank(value))
    return value


def _opened(value: Any) -> Any:
    _require(not _is_closed(value))
    return value


def _watched(name: str, function: Any, check: Callable[..., None]) -> Any:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def checked(*args: Any, **options: Any) -> Any:
        check(name, args[first], args[first + 1 :], options)
        return function(*args, **options)

    return checked


class Watcher:
    def __init__(self, template: Template) -> None:
        self._environment = _WatchedEnvironment()
        self._template = template.within(self._environment)
        self._lock = threading.Lock()

    def watch(self, messages: list[Message], variables: dict[str, Any], num_blanks: int) -> Findings | None:
        """None if it pries."""
        with self._lock:
            findings = self._environment.findings = Findings(num_blanks, call_ids(messages))
            try:
                findings.text = self._template.render(messages, variables)
            except Prying, Refused:
                return None
        return findings
