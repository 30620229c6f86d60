"""Batches of messages as bytes: msgpack `[[name, fields], ...]`, validated on arrival. Nothing is pickled."""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar, get_args

import msgpack
from pydantic import TypeAdapter

from twostroke.cluster.messages import Message

Kind = TypeVar("Kind")


class MalformedFrame(ValueError):
    """The bytes are not a batch of messages. Its text never quotes them."""


class Codec(Generic[Kind]):
    def __init__(self, union: Any) -> None:
        adapters = {kind.__name__: TypeAdapter(kind) for kind in get_args(union)}
        # Every token passes here twice, so the adapters' Python wrappers are skipped.
        self._dump = {name: adapter.serializer.to_python for name, adapter in adapters.items()}
        self._validate = {name: adapter.validator.validate_python for name, adapter in adapters.items()}

    def encode(self, messages: Iterable[Kind]) -> bytes:
        batch = []
        for message in messages:
            name = type(message).__name__
            batch.append((name, self._dump[name](message, exclude_defaults=True, warnings=False)))
        return msgpack.packb(batch)

    def decode(self, frame: bytes) -> list[Kind]:
        try:
            batch = msgpack.unpackb(frame)
            if not isinstance(batch, list):
                raise TypeError
            return [self._validate[name](fields) for name, fields in batch]
        except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
            raise MalformedFrame(f"{type(error).__name__} in a frame of {len(frame)} bytes") from None


_CLUSTER: Codec[Message] = Codec(Message)
encode, decode = _CLUSTER.encode, _CLUSTER.decode
