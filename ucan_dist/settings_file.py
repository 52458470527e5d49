"""Reading settings from a YAML file and from `--set` assignments into one nested dict, which `config` then checks."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from ucan_dist.errors import InputError

# Real settings are four levels deep and hold some dozens of values. These limits stop a runaway file at once.
MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 20_000


def read_settings(path: str | Path | None, flags: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """Return the settings in a YAML file, overridden by the `flags` that were given, and then by `assignments`.

    A flag's name may have dots, as in "columns.weight". An assignment is text such as "align.alpha=3".
    """
    settings = {} if path is None else _expand_dotted_keys(_read_yaml(Path(path)))
    given_flags = [(key, value) for key, value in flags.items() if value]
    for key, value in [*given_flags, *map(_parse_assignment, assignments)]:
        *sections, name = key.split(".")
        level = settings
        for section in sections:
            if not isinstance(level.get(section), dict):
                level[section] = {}
            level = level[section]
        level[name] = value
    return settings


class _SettingsLoader(yaml.BaseLoader):
    """Loads YAML with scalars as text, and refuses repeated keys and documents of runaway depth or size.

    Each setting's own type reads the text, because to YAML the domain `no` is false and `01` is 1.
    """

    depth = 0
    values = 0
    """How many values the document holds so far, with every alias written out."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, values_before = self.peek_event(), self.values
        self.depth += 1
        if self.depth > MAX_YAML_DEPTH:
            raise _yaml_error(f"it is nested more than {MAX_YAML_DEPTH} levels deep", event)
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self.values += getattr(node, "size", 1)
        else:
            self.values += 1
            node.size = self.values - values_before
        if self.values > MAX_YAML_VALUES:
            raise _yaml_error(f"it holds more than {MAX_YAML_VALUES:,} values, with its aliases written out", event)
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise _yaml_error(f'"{key.value}" is given twice. Put all that belongs to it in one place', key)
            seen.add(key.value)
        return mapping

    def construct_scalar(self, node: Any) -> Any:
        plain = {"": None, "~": None, "null": None, ".inf": "inf"}
        return plain.get(node.value, node.value) if node.style is None else node.value


def _yaml_error(problem: str, place: Any) -> yaml.YAMLError:
    return yaml.YAMLError(f"in line {place.start_mark.line + 1}, {problem}.")


def _parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _SettingsLoader)
    except yaml.MarkedYAMLError as error:
        place = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(
            f"{where} is not valid YAML for settings{place}: {problem}. "
            'Indent with spaces, and put quotes around a value that begins with a symbol, as in "*.pkl".'
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{where} is not valid YAML for settings: {error}") from None


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise InputError(f'--set takes KEY=VALUE, such as align.alpha=3. Found "{assignment}".')
    return key.strip(), _parse_yaml(text, f"--set {key}")


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = _parse_yaml(path.read_bytes(), str(path)) or {}
    except OSError as error:
        raise InputError(f"Cannot read the settings in {path}: {error.strerror}.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold settings such as `input: vectors.parquet`.")
    return {name: value for name, value in settings.items() if value is not None}


def _expand_dotted_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with a key such as `align.steps` moved into its section, as `--set` would place it."""
    expanded = {key: value for key, value in settings.items() if "." not in str(key)}
    for key in (key for key in settings if key not in expanded):
        *path, name = key.split(".")
        level: Any = expanded
        for part in path:
            level = level.setdefault(part, {}) if isinstance(level, dict) else None
        if not isinstance(level, dict) or name in level:
            raise InputError(f"The setting {key} is given twice, once with dots and once nested. Keep one.")
        level[name] = settings[key]
    return expanded
