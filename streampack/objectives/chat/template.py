"""Run a chat template in Jinja's sandbox, as transformers does."""

import json
import re
from contextlib import suppress
from datetime import date
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from streampack.core.records import BadRecord
from streampack.errors import ConfigError
from streampack.objectives.chat.values import Message
from streampack.tokenize import Tokenizer

_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_SWITCH = re.compile(r"/\w+")
_KEY = re.compile(r"""(?:\[|\.get\()\s*["'](\w+)|\.(\w+)""")
_TODAY = date(2024, 7, 26)  # a stream must not change with the calendar; Llama 3's template falls back to this day
_USUAL_JSON = json.JSONEncoder(ensure_ascii=False, check_circular=False)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_ATTRIBUTES = {
    jinja2.runtime.LoopContext: ("first", "last", "index", "index0"),
    str: ("startswith", "endswith", "split", "strip", "lstrip", "rstrip"),
    dict: ("get", "items"),
}


class Refused(BadRecord):
    """The template itself will not write this conversation."""


class _Environment(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters["tojson"] = _to_json

    def parsed(self, source: str) -> nodes.Template:
        # Generation marks are not needed, but their scope and the white space around them must stay as they are.
        return self.parse(_GENERATION_TAG.sub(lambda tag: f"{{%{tag[1]} {tag[2] or ''}with {tag[3]}%}}", source))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up an attribute, and skip the sandbox's slow checks where it is plainly safe."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is jinja2.utils.Namespace and not attribute.startswith("_"):
            with suppress(AttributeError):
                return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Write JSON as transformers does, since Jinja's own filter escapes HTML and sorts keys."""
    if not (ensure_ascii or sort_keys) and indent is None and separators is None:
        return _USUAL_JSON.encode(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class Template:
    """This is a compiled chat template, together with the variables that are the same for every conversation."""

    def __init__(self, source: str, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self.source = source
        environment = _Environment()
        try:
            tree = environment.parsed(source)
            self._template = environment.from_string(tree)
        except jinja2.TemplateError as error:
            raise ConfigError(f"the chat template is not valid Jinja: {error}") from None
        self.variable_names = meta.find_undeclared_variables(tree) - {"messages", "add_generation_prompt"}
        texts = (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
        self.keys = {"".join(found) for found in _KEY.findall(source)}  # all that it may read of a message
        self.switches = set(filter(_SWITCH.fullmatch, texts))  # words in a message that the template acts on
        names = {token: name for name, token in tokenizer.controls.items()}
        self._variables = {
            **environment.globals,
            **{f"{role}_token": names[token] for role, token in tokenizer.roles.items() if token in names},
            "raise_exception": _raise_exception,
            "strftime_now": _TODAY.strftime,
            "tools": None,
            "documents": None,
            **variables,
        }

    def render(self, messages: list[Message], variables: dict[str, Any], prompts: bool = False) -> str:
        """Give the text of a conversation, followed by the generation prompt if `prompts` is set, or raise Refused."""
        given = {**self._variables, **variables, "messages": messages, "add_generation_prompt": prompts}
        try:
            return "".join(self._template.root_render_func(self._template.new_context(given, shared=True)))
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, LookupError, AttributeError) as error:
            raise Refused(f"the chat template refuses the conversation: {error}") from None
