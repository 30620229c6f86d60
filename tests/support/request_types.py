"""Walks a client's request type, and makes bodies that differ in one field each.

A path names a field, and a member of a union by its `type` or `role`: `messages:user.content:text.cache_control`.
"""

import collections.abc
import functools
import types
import typing
from typing import Any, Literal, NamedTuple, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

ABSENT = object()
_SCHEMAS = [{"type": "object", "properties": {name: {"type": "integer"}}} for name in ("n", "longer")]
_LEAVES = {str: ["alpha", "beta_gamma"], int: [2, 3], float: [0.25, 0.5], bool: [True, False]}
_LEAVES |= dict.fromkeys((dict, object, Any), _SCHEMAS)


class Case(NamedTuple):
    path: str
    present: list  # with each sample of the field
    absent: Any  # without it, or without the smallest part around it that is optional
    required: bool = False  # then `absent` lacks more than the field


class Walk:
    """`samples(path)` may give a field's values. Where `is_whole(path)`, the walk fills in all and goes no deeper."""

    def __init__(self, samples, is_whole):
        self._samples, self._is_whole = samples, is_whole

    def cases(self, hint, path=""):
        members = _members(hint)
        if (samples := self._samples(path)) is not None:
            yield Case(path, samples, ABSENT)
        elif self._is_whole(path):
            yield Case(path, self._values(hint, path, full=True), ABSENT)
        else:
            if leaves := [value for member in members for value in _leaves(member)]:
                yield Case(path, leaves, ABSENT)
            for member in members:
                if is_typeddict(member):
                    yield from self._object_cases(member, path)
                elif item := _item(member):
                    for case in self.cases(item, path):
                        absent = ABSENT if case.absent is ABSENT else [case.absent]
                        yield case._replace(present=[[value] for value in case.present], absent=absent)

    def _object_cases(self, hint, path):
        tag, fields = _tag(hint), dict(_fields(hint))
        if tag:
            path += f":{tag[1]}"
            yield Case(path, [self._object(hint, path, full=self._is_whole(path))], ABSENT)
            if self._is_whole(path):
                return
            del fields[tag[0]]
        least = self._object(hint, path, full=False)
        for name, (field, required) in fields.items():
            own = f"{path}.{name}".lstrip(".")
            for case in self.cases(field, own):
                without = ABSENT if required else least
                absent = without if case.absent is ABSENT else least | {name: case.absent}
                present = [least | {name: value} for value in case.present]
                yield Case(case.path, present, absent, case.required or (required and case.path == own))

    def _object(self, hint, path, full):
        wanted = {name: field for name, (field, required) in _fields(hint).items() if required or full}
        return {name: self._values(field, f"{path}.{name}".lstrip("."), False)[0] for name, field in wanted.items()}

    def _values(self, hint, path, full):
        if (samples := self._samples(path)) is not None:
            return samples
        values = []
        for member in sorted(_members(hint), key=lambda member: not _is_text(member)):
            if is_typeddict(member):
                values.append(self._object(member, path + (f":{tag[1]}" if (tag := _tag(member)) else ""), full))
            elif item := _item(member):
                values += [[value] for value in self._values(item, path, full)]
            else:
                values += _leaves(member)
            if values and not full:
                break
        assert values, f"no sample for {path}: {hint}"
        return values


def _members(hint):
    origin = get_origin(hint)
    if origin in (typing.Annotated, Required):
        return _members(get_args(hint)[0])
    if origin in (Union, types.UnionType):
        return [member for argument in get_args(hint) for member in _members(argument)]
    return [hint]


def _is_text(hint):
    return hint is str or (is_typeddict(hint) and _tag(hint) in (("type", "text"), ("type", "input_text")))


def _leaves(hint):
    return list(get_args(hint)) if get_origin(hint) is Literal else _LEAVES.get(get_origin(hint) or hint, [])


def _item(hint):
    return get_args(hint)[0] if get_origin(hint) in (list, collections.abc.Iterable, collections.abc.Sequence) else None


@functools.cache
def _fields(hint):
    hints = get_type_hints(hint, include_extras=True)
    return {name: (field, get_origin(field) is Required) for name, field in hints.items()}


def _tag(hint):
    fields = _fields(hint)
    kinds = {name: _members(fields[name][0])[0] for name in ("type", "role") if name in fields}
    tags = [(name, get_args(kind)[0]) for name, kind in kinds.items() if get_origin(kind) is Literal]
    return next((tag for tag in tags if tag != ("type", "message")), None)
