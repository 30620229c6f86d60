"""What the release offered, as recorded in surface/*.json: sections of names, each name with a list of facts.

Every recorded fact must still hold, and any may be added. With RECORD_RELEASE=1 the tests write the files instead: run
them so only with a released twostroke installed.
"""

import json
import os
from collections import defaultdict
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("surface")
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def assert_still_offered(name, sections):
    path = FOLDER / f"{name}.json"
    if os.environ.get("RECORD_RELEASE"):
        path.write_text(dump(sections))
        pytest.skip(f"recorded {path.name}")
    assert not (gone := missing(json.loads(path.read_text()), sections)), "\n".join(["No longer offered:", *gone])


def missing(recorded, sections):
    gone = []
    for section, names in recorded.items():
        if section not in sections:
            gone.append(section)
            continue
        for name, facts in names.items():
            now = sections[section].get(name)
            if now is None:
                gone.append(f"{section}: {name}")
            elif lost := set(facts) - set(now):
                gone.append(f"{section}: {name} had {sorted(lost)}, and has {sorted(now)}")
    return gone


def dump(sections):
    """A line for each name."""

    def lines(names):
        return ",\n".join(f"  {json.dumps(name)}: {json.dumps(sorted(facts))}" for name, facts in sorted(names.items()))

    return (
        "{\n"
        + ",\n".join(f" {json.dumps(title)}: {{\n{lines(names)}\n }}" for title, names in sections.items())
        + "\n}\n"
    )


def shape(documents, constants=(), opaque=()):
    """The types at each path of some JSON documents. Keys in `constants` give their values, and `opaque` no members."""
    facts = defaultdict(set)

    def visit(value, path, key):
        if path:
            literal = key in constants and not isinstance(value, dict | list)
            facts[path].add(json.dumps(value) if literal or value is None else JSON_TYPES[type(value)])
        if isinstance(value, list):
            for item in value:
                visit(item, f"{path}[]", key)
        elif isinstance(value, dict):
            for name, item in value.items():
                visit(item, f"{path}.{'*' if key in opaque else name}".lstrip("."), name)

    for document in documents:
        visit(document, "", None)
    return dict(facts)
