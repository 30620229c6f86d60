"""The store in a Redis or Valkey server, which the routers of several hosts share. `server.lua` does the work."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import msgpack

from twostroke.cluster.redis_client import redis_client
from twostroke.router.api.store.backend import (
    ENTRY_BYTES,
    EXPIRED_A_CALL,
    VERSION,
    Section,
    StoredResponse,
    Tail,
    Terms,
    Verdict,
    Write,
)

PREFIX = f"twostroke:responses:{VERSION}:"
# Routers remove what has expired. The keys' own expiry only serves when none is left, and is later than that of any
# entry of the KV tier, or a server with `volatile-ttl` would evict all responses before the first page.
_LEFT_OVER_SECONDS = 8 * 86400


class ServerBackend:
    def __init__(self, url: str, terms: Terms) -> None:
        self._script = redis_client(url).register_script(files(__package__).joinpath("server.lua").read_bytes())
        self._prefix = f"{PREFIX}{terms.space}:"
        times = (terms.seconds, terms.lease_seconds, terms.seconds + _LEFT_OVER_SECONDS)
        milliseconds = [round(1000 * seconds) for seconds in times]
        self._terms = msgpack.packb([terms.most_bytes, *milliseconds, ENTRY_BYTES, EXPIRED_A_CALL])

    def put(self, id: str, response: StoredResponse, owner: str | None) -> bool:
        return bool(self._call("put", [id, owner], response.response, response.input, response.output, response.plan))

    def get(self, wanted: Mapping[str, Sequence[Section]], most_bytes: int) -> dict[str, StoredResponse]:
        found = {}
        for id, is_open, plan, length, values in self._call("get", [most_bytes, list(wanted.items())]):
            sections: dict[str, Any] = dict(zip(wanted[id.decode()], values, strict=True))
            found[id.decode()] = StoredResponse(**sections, is_open=bool(is_open), has_plan=plan > 0, log_length=length)
        return found

    def delete(self, id: str) -> bool:
        return bool(self._call("delete", id))

    def cancel(self, id: str, owner: str) -> bool:
        return bool(self._call("cancel", [id, owner]))

    def write(self, writes: Sequence[Write]) -> list[Verdict]:
        return [verdict.decode() for verdict in self._call("write", writes)]

    def read(self, offsets: Mapping[str, int]) -> dict[str, Tail]:
        return {id.decode(): Tail(data, next(iter(ended), None)) for id, data, ended in self._call("read", offsets)}

    def claim(self, owner: str, most: int) -> list[str]:
        return [id.decode() for id in self._call("claim", [owner, most])]

    def _call(self, name: str, batch: object, *large: bytes) -> Any:
        packed = msgpack.packb(batch, use_bin_type=False)  # the server's msgpack has only strings
        return self._script([self._prefix], [name, packed, self._terms, *large])
