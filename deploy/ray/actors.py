"""What runs inside Ray. Ray carries only these few calls; requests and KV never pass through it."""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any

import ray

from twostroke.cluster.errors import UserError
from twostroke.deploy.config import settings_from_mapping
from twostroke.deploy.node import Node
from twostroke.deploy.role import Role, configure_logging

NAMESPACE = "twostroke"


class RoleHost(Node):
    """Holds the resources of a worker or of its ranks on one node, and supervises roles as child processes."""

    def __init__(self, role: Role, name: str, values: dict[str, Any]) -> None:
        settings = settings_from_mapping(values)
        configure_logging(f"{name} host", settings.log_level)
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it for every actor, and it would starve the kernels
        super().__init__(role, name, settings)


class Scale:
    """The numbers of workers that a deployment should have. It is named after the deployment's URL."""

    def __init__(self, counts: dict[str, int]) -> None:
        self._counts = counts

    def update(self, changes: dict[str, int]) -> dict[str, int]:
        self._counts |= changes
        return self._counts


@contextlib.contextmanager
def connect(address: str) -> Iterator[None]:
    """Join an existing cluster, and never start one."""
    if address != "auto":
        host, _, port = address.rpartition(":")
        if "://" in address or not host or not port.isdecimal():
            raise UserError(f"--ray takes auto or the HOST:PORT that `ray start --head` printed, not {address[:80]!r}")
        try:  # Ray itself would keep trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, OverflowError, UnicodeError) as error:
            raise UserError(f"no Ray cluster answers at {address}: {error}") from None
    try:
        ray.init(address=address, namespace=NAMESPACE, logging_level="warning")
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(f"cannot join the Ray cluster at {address}: {' '.join(str(error).split())[:300]}") from None
    try:
        yield
    finally:
        ray.shutdown()


def change_scale(address: str, url: str | None, changes: dict[str, int]) -> tuple[str, dict[str, int]]:
    """Returns the deployment's URL and its new numbers."""
    with connect(address):
        urls = ray.util.list_named_actors()
        matching = [name for name in urls if url is None or name == url.rstrip("/")]
        if not urls:
            raise UserError(f"no twostroke deployment runs on the Ray cluster at {address}")
        if len(matching) != 1:
            raise UserError(f"choose a deployment with --url: {', '.join(sorted(urls))}")
        return matching[0], ray.get(ray.get_actor(matching[0]).update.remote(changes))
