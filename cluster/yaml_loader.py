"""YAML without its surprises.

Only true and false are booleans, so `on` stays a word. `1:30` and dates stay text, `010` is ten and `1e-3` is a number.
A repeated key is an error, and nesting and aliases are limited.
"""

import re
from typing import Any

import yaml

from twostroke.cluster.errors import UserError

MAX_VALUES = 1_000_000  # with every alias expanded

# Text copied from a web page has no-break spaces, which YAML would take for part of a key.
_PASTED_SPACES = re.compile(r"^[ \xa0]+|(?<=[:-])\xa0+", re.MULTILINE)
_MARKDOWN_FENCE = re.compile(r"```\w*(\n.*\n)```", re.DOTALL)
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+",
    "float": r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + tag, re.compile(rf"(?:{pattern})\Z")) for tag, pattern in _SCALARS.items()]
    }

    def __init__(self, text: str, max_depth: int, numbers: bool) -> None:
        super().__init__(text)
        self.max_depth = max_depth
        self.numbers = numbers
        self.depth = 0
        self.extent: dict[int, tuple[int, int]] = {}  # id of a finished node: (values, levels) beneath it

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > self.max_depth + 1:
            raise ValueError(f"it is nested more than {self.max_depth} deep")
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if not is_alias:
            self._measure(node)
        elif id(node) not in self.extent:
            raise ValueError("an alias refers to a value that contains it")
        return node

    def _measure(self, node: Any) -> None:
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
            children = [child for pair in node.value for child in pair]
        extents = [self.extent[id(child)] for child in children]
        values = 1 + sum(count for count, _ in extents)
        levels = max((1 + below for _, below in extents), default=0)
        if values > MAX_VALUES:
            raise ValueError(f"its aliases expand to more than {MAX_VALUES:,} values")
        if levels > self.max_depth:
            raise ValueError(f"it is nested more than {self.max_depth} deep")
        self.extent[id(node)] = (values, levels)


def _number(loader: _Loader, node: yaml.ScalarNode) -> int | float | str:
    kind = int if node.tag == _TAG + "int" else float
    return kind(node.value) if loader.numbers else node.value


_Loader.add_constructor(_TAG + "int", _number)
_Loader.add_constructor(_TAG + "float", _number)
# JSON escapes an emoji as two surrogates, which PyYAML leaves apart.
_Loader.add_constructor(_TAG + "str", lambda _, node: node.value.encode("utf-16", "surrogatepass").decode("utf-16"))


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value[:80]!r}")
            seen.add(key.value)


def _load(text: str, max_depth: int, numbers: bool) -> Any:
    loader = _Loader(text, max_depth, numbers)
    documents = []
    while loader.check_data():
        if (document := loader.get_data()) is not None:
            documents.append(document)
        loader.extent.clear()
    if len(documents) > 1:
        raise ValueError("it holds more than one document")
    return documents[0] if documents else None


def _load_with_tabs(text: str, max_depth: int, numbers: bool) -> Any:
    """Editors insert tabs where YAML allows none. Read them if their width makes no difference."""
    readings, errors = [], []
    for width in (2, 4, 8):
        lines = (line.expandtabs(width) if line.lstrip(" ").startswith("\t") else line for line in text.split("\n"))
        try:
            readings.append(_load("\n".join(lines).replace("\t", " "), max_depth, numbers))
        except yaml.MarkedYAMLError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    if any(reading != readings[0] for reading in readings):
        number = text.count("\n", 0, text.index("\t")) + 1
        raise ValueError(f"tabs, first in line {number}, leave its indentation unclear; use spaces")
    return readings[0]


def parse_yaml(text: str, source: str, max_depth: int, numbers: bool) -> Any:
    if fenced := _MARKDOWN_FENCE.fullmatch(text.strip()):
        text = fenced[1]
    text = _PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    try:
        try:
            return _load(text, max_depth, numbers)
        except yaml.scanner.ScannerError:
            if "\t" not in text:
                raise
            return _load_with_tabs(text, max_depth, numbers)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise UserError(f"{source}{line} is not valid YAML: {error.problem}") from None
    except (
        yaml.YAMLError,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
    ) as error:  # a wrong explicit tag raises any
        raise UserError(f"cannot read {source}: {str(error).splitlines()[0][:200]}") from None
