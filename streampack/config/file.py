"""Read settings from a YAML file, which may describe several splits."""

import os
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from streampack.config.plain import plain
from streampack.core import naming
from streampack.errors import ConfigError

_ENDS = ("steps", "num_tokens", "epochs")
_TRAINING_ONLY = (*_ENDS, "phases", "skip_steps", "drop_last")
_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    """This YAML loader refuses a repeated key, and reads numbers as people mean them."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Before `<<` is expanded, whose keys may be overridden. A mapping comes here again when it is merged.
        if not getattr(node, "is_checked", False):
            self._refuse_repeated_keys(node)
            node.is_checked = True  # type: ignore[attr-defined]
        super().flatten_mapping(node)

    def _refuse_repeated_keys(self, node: yaml.MappingNode) -> None:
        seen = set()
        for key_node, _ in node.value:
            key = "<<" if key_node.tag == _MERGE else self.construct_object(key_node)
            if not isinstance(key, Hashable):
                continue
            if key in seen:
                problem = f"`{key}` is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
            seen.add(key)

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """Read an integer in base 10, where YAML 1.1 would read 01234 as octal and 12:30 in base 60."""
        if ":" in node.value:
            return str(node.value)
        return int(node.value) if re.fullmatch(r"[-+]?[0-9]+", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
# YAML 1.1 would read 1e3 as text.
_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,2}$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))


def _read(path: str | os.PathLike[str]) -> Any:
    try:
        return yaml.load(Path(path).expanduser().read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a secret
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise ConfigError(f"{path}, line {line}: {error.problem}") from None
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


class ConfigFile:
    """A config file is read once, and then gives the settings of any of its splits. A mapping may stand for one."""

    def __init__(self, path: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        self.path = path
        self.name = "the config" if isinstance(path, Mapping) else str(path)
        settings = plain(path) if isinstance(path, Mapping) else _read(path)
        splits = settings.pop("splits", None) or {} if isinstance(settings, dict) else None
        if not isinstance(splits, dict) or not all(isinstance(own, dict) for own in splits.values()):
            raise ConfigError(f"{self.name} must map settings to values, and `splits` must map names to settings")
        self._shared: dict[str, Any] = {str(name): value for name, value in settings.items()}
        self.splits: dict[str, dict[str, Any]] = {naming.usual_split(str(name)): own for name, own in splits.items()}
        if len(self.splits) < len(splits):
            raise ConfigError(f"{self.name}: `splits` names one split in two ways, among {list(splits)}; keep one")
        self.default_split = str(self._shared.get("split") or naming.TRAIN)

    @property
    def has_holdout(self) -> bool:
        source = self._shared.get("source")
        entries = source.values() if isinstance(source, dict) else ()
        return any(isinstance(own, dict) and own.get("holdout") for own in (self._shared, *entries))

    def settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Merge the file's settings, then those under `splits` for the chosen split, and then the overrides."""
        overrides = dict(overrides)
        split = str(overrides.pop("split", self.default_split))
        settings = {**self._shared, "split": split}
        if split != self.default_split:
            settings = {name: value for name, value in settings.items() if name not in _TRAINING_ONLY}
        own = self.splits.get(naming.usual_split(split), {})
        if "source" in own and split != naming.TRAIN:  # files of its own, rather than a share of the training files
            own = {"split": naming.ALL, **own}
            if own["split"] == naming.ALL:
                overrides.pop("holdout", None)
                own = {"holdout": 0, **own}
        for layer in (own, overrides):
            if not layer.keys().isdisjoint(_ENDS):
                settings.update(dict.fromkeys(_ENDS))
            settings.update(layer)
        return settings

    def training_settings(self, overrides: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the settings of the training split, or None if the chosen split is not held out from it."""
        split = str(overrides.get("split", self.default_split))
        training = naming.TRAIN if naming.is_for_evaluation(self.default_split) else self.default_split
        if split in (training, naming.TRAIN, naming.ALL):
            return None
        if "source" in overrides and "source" in self.splits.get(naming.usual_split(split), {}):
            overrides = {name: value for name, value in overrides.items() if name != "source"}
        settings = self.settings({**overrides, "split": training})
        return settings if "source" in settings else None
