"""The task that Slurm runs on a node: it keeps some roles running there, and tells the launcher how they are."""

import dataclasses
import json
import signal
import time

from twostroke.cluster import status
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.node import Node
from twostroke.deploy.role import Role, configure_logging
from twostroke.deploy.supervisor import child

BEAT_SECONDS = 0.25


def run_node(role: Role, settings: Settings) -> None:
    name = str(settings.worker_id)
    configure_logging(name, settings.log_level)
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    node = Node(role, name, settings, fill=True)
    while not stops:
        if not child.restarts_asked.empty():
            child.restarts_asked.get()
            node.restart()
        if (state := node.state()).error:
            raise UserError(state.error)
        status.report("heartbeat", node=json.dumps(dataclasses.asdict(state)))
        time.sleep(BEAT_SECONDS)
    node.stop(hand_on=False)


if __name__ == "__main__":
    child.main(run_node)
