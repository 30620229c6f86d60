"""ruamel.yaml's safe loader, with limits. It also reads text that was pasted, or indented with tabs.

Only true and false are booleans, so `on` stays a word. `1:30` and dates stay text, `010` is ten and `1e-3` is a number.
"""

import functools
import re
from collections import Counter
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, Tag, VersionedResolver, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError

from twostroke.cluster.errors import UserError

MAX_VALUES = 1_000_000  # with every alias expanded

# Text copied from a web page has no-break spaces, which YAML would take for part of a key.
_PASTED_SPACES = re.compile(r"^[ \xa0]+|(?<=[:-])\xa0+", re.MULTILINE)
_MARKDOWN_FENCE = re.compile(r"```\w*(\n.*\n)```", re.DOTALL)
_WORDS = r"(?P<null>~|null|Null|NULL|)|(?P<bool>true|True|TRUE|false|False|FALSE)|(?P<merge><<)"
_NUMBERS = r"|(?P<int>[-+]?[0-9]+)|(?P<float>[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"


class _Resolver(VersionedResolver):
    """A plain scalar is text unless `types` matches it, so that a name such as 2026-01-02 or 0x10 stays as written."""

    processing_version = (1, 2)

    def __init__(self, types: str, **options: Any) -> None:
        super().__init__(**options)
        self.types = re.compile(types)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and implicit[0]:
            found = self.types.fullmatch(value)
            return Tag(suffix=f"tag:yaml.org,2002:{found.lastgroup if found else 'str'}")
        return super().resolve(kind, value, implicit)


def parse_yaml(text: str, source: str, max_depth: int, numbers: bool) -> Any:
    if fenced := _MARKDOWN_FENCE.fullmatch(text.strip()):
        text = fenced[1]
    text = _PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    try:
        try:
            return _load(text, max_depth, numbers)
        except MarkedYAMLError:
            if "\t" not in text:
                raise
            return _load_with_tabs(text, max_depth, numbers)
    except MaxDepthExceededError:
        raise UserError(f"{source} is nested more than {max_depth} deep") from None
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise UserError(f"{source}{line} is not valid YAML: {error.problem}") from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:  # a wrong tag raises any
        raise UserError(f"cannot read {source}: {str(error).partition(chr(10))[0][:200]}") from None


def _load(text: str, max_depth: int, numbers: bool) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = functools.partial(_Resolver, _WORDS + _NUMBERS if numbers else _WORDS)
    yaml.max_depth = max_depth + 1
    roots = [root for root in yaml.compose_all(text) if root.tag != "tag:yaml.org,2002:null"]
    if len(roots) > 1:
        raise ValueError("it holds more than one document")
    # Level by level, with how often each node occurs. It comes before construction, where merges copy their aliases.
    level, values = Counter(roots), 0
    for _ in range(max_depth + 1):
        if (values := values + level.total()) > MAX_VALUES:
            raise ValueError(f"its aliases expand to more than {MAX_VALUES:,} values")
        above, level = level, Counter()
        for node, count in above.items():
            for child in _visit(node):
                level[child] += count
    if level:
        raise ValueError(f"it is nested more than {max_depth} deep, or an alias refers to a value that contains it")
    return yaml.constructor.construct_document(roots[0]) if roots else None


def _visit(node: Node) -> list[Node]:
    """Check and mend one node, and return its children."""
    if isinstance(node, ScalarNode):  # JSON escapes an emoji as two surrogates, which the scanner leaves apart
        node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        return []
    if not isinstance(node, MappingNode):
        return node.value
    seen = set()  # the library's own check skips a mapping with a merge, and prints the values, which may be secrets
    for key in (key for key, _ in node.value if isinstance(key, ScalarNode)):
        if node.flow_style and not key.style:
            key.value = key.value.removesuffix(":")  # the scanner keeps the colons of {a:, b:}
        if key.value in seen:
            raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value[:80]!r}")
        seen.add(key.value)
    return [child for pair in node.value for child in pair]


def _load_with_tabs(text: str, max_depth: int, numbers: bool) -> Any:
    """Editors insert tabs where YAML allows none. Read them if their width makes no difference."""
    readings, errors = [], []
    for width in (2, 4, 8):
        lines = (line.expandtabs(width) if line.lstrip(" ").startswith("\t") else line for line in text.split("\n"))
        try:
            readings.append(_load("\n".join(lines).replace("\t", " "), max_depth, numbers))
        except MarkedYAMLError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    if any(reading != readings[0] for reading in readings):
        number = text.count("\n", 0, text.index("\t")) + 1
        raise ValueError(f"tabs, first in line {number}, leave its indentation unclear; use spaces")
    return readings[0]
