"""`twostroke ranks`: runs, on this host, the ranks that a worker on another host asks for."""

import logging
import os
import signal
import threading
from dataclasses import replace

from twostroke.cluster import addresses, status
from twostroke.cluster.errors import UserError
from twostroke.cluster.messages import PROTOCOL
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.engine.executor import remote
from twostroke.engine.executor.messages import StartFailed

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.5


def run(settings: Settings) -> None:
    """On SIGTERM it exits, and the workers that have ranks here end too."""
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    network = Network(settings)
    inbox = remote.Inbox(network, f"tcp://{addresses.join_host_port(network.host, settings.port)}")
    log.info("a worker gets ranks here with --rank-hosts %s", inbox.address.removeprefix("tcp://"))
    status.report("ready", address=inbox.address)
    while not stops:
        status.report("heartbeat")
        match inbox.receive(BEAT_SECONDS):
            case _, remote.StartRanks() as order:
                threading.Thread(target=_serve, args=(settings, order), daemon=True).start()


def _serve(own: Settings, order: remote.StartRanks) -> None:
    try:
        if order.protocol != PROTOCOL:
            raise UserError(f"its protocol is {PROTOCOL}, but the worker's is {order.protocol}")
        settings = _on_this_host(remote.parse_settings(order.settings), own)
        log.info("starting %d ranks of %s, from rank %d", order.count, settings.worker_id or "a worker", order.first)
        for rank in range(order.first, order.first + order.count):
            threading.Thread(target=remote.keep_rank, args=(settings, rank, order.worker), daemon=True).start()
    except (UserError, TypeError, ValueError) as error:  # the last two, from the settings of another version
        log.error("refused the worker at %s: %s", order.worker, error)
        line = remote.Line(Network(own), order.worker, own.heartbeat_timeout, lambda _: None, order.first)
        line.send(StartFailed(str(error)))  # the line closes when the worker has gone


def _on_this_host(worker: Settings, own: Settings) -> Settings:
    """The worker's settings, but for this host's address and files."""
    draft = own.draft if os.path.isdir(own.draft) and os.path.isabs(worker.draft) else worker.draft
    return replace(worker, model=own.model, draft=draft, advertise=own.advertise, port_range=own.port_range)
