"""The two sides of a member's state machine, which knows neither sockets nor clocks."""

from typing import Protocol

from twostroke.cluster.messages import Held, Message, Output, Stats


class Outbox(Protocol):
    def to_router(self, message: Message) -> None: ...

    def to_detokenizer(self, address: str, tokens: Output) -> None: ...


class Work(Protocol):
    def handle(self, message: Message) -> None:
        """Take one message, which may be stale, repeated or meant for another role."""

    def step(self) -> None:
        """Do one round of work, if there is any."""

    def timeout(self) -> float | None:
        """Seconds that may pass before the next `step`; None to wait for a message."""

    def held(self) -> list[Held]: ...

    def held_count(self) -> int: ...

    def stats(self) -> Stats: ...
