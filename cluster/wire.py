"""Batches of messages on a socket: msgpack `[[name, fields], ...]`, validated on arrival. Nothing is pickled."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar, get_args

import msgpack
import zmq
from pydantic import TypeAdapter

from twostroke.cluster.messages import Admit, Message

log = logging.getLogger(__name__)

Kind = TypeVar("Kind")
Socket = zmq.Socket[bytes]

NOBLOCK = int(zmq.NOBLOCK)
BYTES_A_TURN = 2**20  # of frames that a process takes from one socket, before it sees to the others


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


def encode(messages: Iterable[Message]) -> bytes:
    """The choices of one prompt share its list. All but the first of them travel with an empty one."""
    batch, prompt = list(messages), None
    for index, message in enumerate(batch):
        if type(message) is Admit:
            if message.job.prompt is prompt:
                batch[index] = replace(message, job=replace(message.job, prompt=[]))
            prompt = message.job.prompt
    return _CLUSTER.encode(batch)


def decode(frame: bytes) -> list[Message]:
    batch = _CLUSTER.decode(frame)
    prompt: list[int] = []
    for index, message in enumerate(batch):
        if type(message) is Admit:
            prompt = message.job.prompt or prompt
            batch[index] = replace(message, job=replace(message.job, prompt=prompt))
    return batch


def send(socket: Socket, messages: Iterable[Message]) -> None:
    """Never blocks."""
    try:
        socket.send(encode(messages), NOBLOCK)
    except zmq.Again:
        log.debug("dropped a frame for a peer that is absent or far behind")


class Receiver:
    malformed_frames = 0

    def decode(self, frame: bytes) -> list[Message]:
        """A frame's messages. A malformed frame has none, and is counted."""
        try:
            return decode(frame)
        except MalformedFrame as error:
            self.malformed_frames += 1
            if self.malformed_frames.bit_count() == 1:  # the 1st, 2nd, 4th and so on, lest a flood fill the log
                log.warning("dropped a malformed frame (%d so far): %s", self.malformed_frames, error)
            return []

    def receive(self, socket: Socket, limit: int = 1000) -> Iterator[Message]:
        """The messages that have already arrived, from at most `limit` frames and one turn's bytes."""
        size = 0
        while limit and size < BYTES_A_TURN:
            try:
                frame = socket.recv(NOBLOCK)
            except zmq.Again:
                return
            limit, size = limit - 1, size + len(frame)
            yield from self.decode(frame)
