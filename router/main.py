"""The router process: the HTTP server, and the dispatcher behind it, on one event loop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn
import uvloop

from twostroke.cluster import addresses
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.router.api.connection import HttpConnection
from twostroke.router.api.served_model import ServedModel
from twostroke.router.app import create_app
from twostroke.router.core.dispatcher import Dispatcher
from twostroke.text.grammar.launcher import launcher_for

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_IDLE_CONNECTION_SECONDS = 75  # longer than clients and proxies keep one, so that they never reuse a closing one
_FLUSH_SECONDS = 2  # after the drain, for clients to take the rest of their answers


class _DrainingServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals start a drain, during which the server must keep answering."""
        yield


def run(settings: Settings) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its pool would take the model's cores
    sys.setswitchinterval(0.001)  # the event loop needs the GIL several times for each token
    _allow_many_connections()
    with _listen(settings.host, settings.port) as listener:
        model = ServedModel(settings)
        launcher_for(settings.model).start()  # or the first grammar would wait for its tokenizer
        uvloop.run(_serve(settings, model, listener))


async def _serve(settings: Settings, model: ServedModel, listener: socket.socket) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    dispatcher = Dispatcher(settings)
    await dispatcher.start()
    try:
        server = _DrainingServer(_config(settings, model, dispatcher))
        gc.freeze()  # or each full collection would walk every module, and stall the streams
        gc.set_threshold(50_000)  # a large body's passing objects would otherwise age, and set off full collections
        serving = asyncio.create_task(server.serve([listener]))
        serving.add_done_callback(lambda _: stopping.set())
        port = listener.getsockname()[1]
        addresses.publish(settings.address_file, settings.host, port, dispatcher.address, settings.advertise)
        await stopping.wait()
        logger.info("draining: open requests have %g s to finish", settings.drain_timeout)
        dispatcher.drain()
        await dispatcher.drained()
        server.should_exit = True
        await serving
    finally:
        await dispatcher.stop()


def _config(settings: Settings, model: ServedModel, dispatcher: Dispatcher) -> uvicorn.Config:
    return uvicorn.Config(
        create_app(model, dispatcher),
        http=HttpConnection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        headers=[
            ("x-twostroke-acceptance", "synthetic" if settings.synthetic else "real"),
            ("x-content-type-options", "nosniff"),
        ],
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=address[0] == "::")
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0].lower()
        raise UserError(f"cannot listen on {host} port {port}: {reason}") from None


def _allow_many_connections() -> None:
    """Each stream is an open file, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
