"""The router process: the HTTP server, and the dispatcher behind it, on one event loop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import ssl
import sys
import time
from collections.abc import Iterator

import uvicorn
import uvloop

from twostroke.cluster import addresses
from twostroke.cluster.errors import UserError
from twostroke.cluster.memory import settle
from twostroke.cluster.settings import Settings
from twostroke.router.api.openai.responses.stored import StoredResponses
from twostroke.router.api.served_model import ServedModel
from twostroke.router.app import create_app
from twostroke.router.core.dispatcher import Dispatcher
from twostroke.router.listener import Acceptor, Connection, Listener
from twostroke.text.grammar.launcher import launcher_for

logger = logging.getLogger(__name__)

_IDLE_CONNECTION_SECONDS = 75  # longer than clients and proxies keep one, so that they never reuse a closing one
_SIBLING_SECONDS = 5.0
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
    tls = _tls_context(settings.ssl_certfile, settings.ssl_keyfile) if settings.ssl_certfile else None
    listener = Listener(settings.host, settings.port, keyed=bool(settings.api_key), tls=tls is not None)
    with contextlib.closing(listener):
        model = ServedModel(settings)
        launcher_for(settings.model).start()  # or the first grammar would wait for its tokenizer
        uvloop.run(_serve(settings, model, listener, tls))


async def _serve(settings: Settings, model: ServedModel, listener: Listener, tls: ssl.SSLContext | None) -> None:
    stopping = asyncio.Event()
    signalled: set[int] = set()
    dispatcher = Dispatcher(settings)

    def on_signal(number: int) -> None:
        if stopping.is_set() and number != signal.SIGUSR1 and signalled == {signal.SIGUSR1}:
            dispatcher.drain()
        signalled.add(number)
        stopping.set()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    url = addresses.http_url(settings.host, listener.port, settings.advertise, tls is not None)
    stored = StoredResponses(model, dispatcher)
    config = _config(settings, model, dispatcher, stored)
    config.load()
    config.ssl = tls
    server = _DrainingServer(config)
    await dispatcher.start(url, listener.identity)
    try:
        if listener.borrowed:
            await _meet_sibling(settings, dispatcher, listener)
        listener.has_joined = True
        stored.start()
        acceptor = Acceptor(listener, server, dispatcher.peers)

        def on_change() -> None:
            acceptor.adjust()
            if dispatcher.refusal:
                stopping.set()

        settle()
        gc.set_threshold(50_000)  # a large body's passing objects would otherwise age, and set off full collections
        serving = asyncio.create_task(server.serve([]))
        serving.add_done_callback(lambda _: stopping.set())
        dispatcher.on_change, dispatcher.connections = on_change, acceptor.connections
        asyncio.get_running_loop().call_soon(on_change)  # once the server has started
        addresses.publish(
            settings.address_file, settings.host, listener.port, dispatcher.address, settings.advertise, tls is not None
        )
        await stopping.wait()
        if not dispatcher.refusal:
            if hand_over := signalled == {signal.SIGUSR1}:
                logger.info("handing over: open requests run to their end")
            else:
                logger.info("draining: open requests have %g s to finish", settings.drain_timeout)
            acceptor.retire()
            stored.drain()
            dispatcher.drain(hand_over)
            await dispatcher.drained(acceptor.in_use)
        acceptor.close()
        await stored.stop()
        server.should_exit = True
        await serving
        if dispatcher.refusal:
            raise dispatcher.refusal
    finally:
        await dispatcher.stop()


async def _meet_sibling(settings: Settings, dispatcher: Dispatcher, listener: Listener) -> None:
    """The router that lent its port must turn out to be of this cluster, or to have ended since."""
    since = time.monotonic()
    while not dispatcher.peers.siblings and (lenders := listener.lenders()):
        if dispatcher.refusal:
            raise dispatcher.refusal
        if not any(lenders):  # they are still loading their tokenizers
            since = time.monotonic()
        elif time.monotonic() - since > _SIBLING_SECONDS:
            reason = "a router of another cluster has it; to join that one, give the same --router and secret"
            raise UserError(f"cannot listen on {settings.host} port {listener.port}: {reason}")
        await asyncio.sleep(0.02)
    listener.lend()


def _config(settings: Settings, model: ServedModel, dispatcher: Dispatcher, stored: StoredResponses) -> uvicorn.Config:
    return uvicorn.Config(
        create_app(model, dispatcher, stored),
        http=Connection,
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
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )


def _tls_context(certificate: str, key: str | None) -> ssl.SSLContext:
    """OpenSSL's errors don't say which file is at fault, and it would ask the terminal for a passphrase."""
    named_certificate = f"--ssl-certfile {certificate}"
    named_key = f"--ssl-keyfile {key}" if key else named_certificate

    def passphrase() -> str:
        raise UserError(f"{named_key}: the key is encrypted; `openssl pkey` writes it without its passphrase")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(certificate)
    except OSError as error:
        problem = "it holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
        raise UserError(f"{named_certificate}: {problem}") from None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise UserError(f"{named_key}: its key is not that of the certificate in {certificate}") from None
        if error.reason and error.reason.endswith(("TOO_SMALL", "TOO_WEAK")):
            raise UserError(f"{named_certificate}: OpenSSL finds it too weak ({error.reason})") from None
        advice = "" if key else "; give --ssl-keyfile"
        raise UserError(f"{named_key}: it holds no private key in PEM form{advice}") from None
    except OSError as error:
        raise UserError(f"{named_key}: {error.strerror}") from None
    return context


def _allow_many_connections() -> None:
    """Each stream is an open file, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
