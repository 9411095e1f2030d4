"""Check settings against a schema, and say what is wrong in the user's own terms."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, get_args, get_type_hints

import msgspec

from streampack.config.conditions import as_conditions
from streampack.config.plain import as_count
from streampack.errors import ConfigError

# Not `seq_len`, for which 4k may mean 4,096.
_SHORTHANDS = {"where": as_conditions, **dict.fromkeys(("num_tokens", "steps", "step", "ramp_steps"), as_count)}


def convert[T: msgspec.Struct](settings: Mapping[str, Any], schema: type[T], context: str = "") -> T:
    """Build a schema's struct from plain settings, or raise a ConfigError whose message starts with `context`."""
    known = schema.__struct_fields__
    if unknown := [name for name in settings if name not in known]:
        alike = difflib.get_close_matches(str(unknown[0]), known, 1)
        remedy = f"did you mean `{alike[0]}`?" if alike else f"the settings are {', '.join(known)}"
        raise ConfigError(f"{context}`{unknown[0]}` is not a setting; {remedy}")
    required = {field.name for field in msgspec.structs.fields(schema) if field.required}
    values = {name: value for name, value in settings.items() if value is not None or name in required}
    for name in _SHORTHANDS.keys() & values.keys():
        values[name] = _SHORTHANDS[name](values[name])
    try:
        return msgspec.convert(values, schema, strict=False)  # a URL's options are all text
    except msgspec.ValidationError as error:
        raise ConfigError(context + _describe(error, settings, schema)) from None


def convert_mode(setting: str, given: Any, union: Any) -> Any:
    """Build a packing or an objective from its name, or from a mapping of `kind` and that kind's options."""
    if isinstance(given, get_args(union)):
        return given
    kinds = {kind.__struct_config__.tag: kind for kind in get_args(union)}
    options = dict(given) if isinstance(given, Mapping) else {"kind": given}
    name = options.pop("kind", None)
    if not isinstance(name, str) or name not in kinds:
        raise ConfigError(f"{setting}: the kind {name!r} is unknown; use one of {list(kinds)}")
    return convert(options, kinds[name], f"{setting}: ")


def _describe(error: msgspec.ValidationError, settings: Mapping[str, Any], schema: type) -> str:
    if isinstance(error.__cause__, ConfigError):
        return str(error.__cause__)
    problem, _, path = str(error).partition(" - at `$.")
    name = re.split(r"\W", path)[0]
    if name == "where":
        problem += '; it is a list like [["score", ">=", 3]]'
    if choices := _choices(get_type_hints(schema).get(name)):
        problem += f"; use one of {choices}"
    if name in settings and name != "storage_options":  # which may hold a secret
        return f"{name}={settings[name]!r:.200}: {problem}"
    return f"{name}: {problem}" if name else problem


def _choices(annotation: Any) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [word for inner in get_args(annotation) for word in _choices(inner)]
