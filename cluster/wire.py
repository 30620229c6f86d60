"""Batches of messages as bytes: msgpack `[[name, fields], ...]`, validated on arrival. Nothing is pickled."""

from collections.abc import Iterable
from typing import Any, get_args

import msgpack
from pydantic import TypeAdapter

from twostroke.cluster.messages import Message

_ADAPTERS: dict[str, TypeAdapter[Any]] = {kind.__name__: TypeAdapter(kind) for kind in get_args(Message)}
# Every token passes here twice, so the adapters' Python wrappers are skipped.
_DUMP = {name: adapter.serializer.to_python for name, adapter in _ADAPTERS.items()}
_VALIDATE = {name: adapter.validator.validate_python for name, adapter in _ADAPTERS.items()}


class MalformedFrame(ValueError):
    """The bytes are not a batch of messages. Its text never quotes them."""


def encode(messages: Iterable[Message]) -> bytes:
    batch = []
    for message in messages:
        name = type(message).__name__
        batch.append((name, _DUMP[name](message, exclude_defaults=True, warnings=False)))
    return msgpack.packb(batch)


def decode(frame: bytes) -> list[Message]:
    try:
        batch = msgpack.unpackb(frame)
        if not isinstance(batch, list):
            raise TypeError
        return [_VALIDATE[name](fields) for name, fields in batch]
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise MalformedFrame(f"{type(error).__name__} in a frame of {len(frame)} bytes") from None
