"""The task that Slurm runs on each node: it keeps that node's workers running, one for every `--tp` GPUs."""

import signal
import time

from twostroke.cluster import status
from twostroke.cluster.settings import Settings
from twostroke.deploy.gpus import place_workers, usable_gpus
from twostroke.deploy.role import Role, configure_logging
from twostroke.deploy.supervisor import child
from twostroke.deploy.supervisor.supervisor import WORKER_STOP_GRACE, Supervisor


def run_node(role: Role, settings: Settings) -> None:
    node = str(settings.worker_id)
    configure_logging(node, settings.log_level)
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))

    gpus = usable_gpus(settings)
    workers = [(role, f"{node}-{index}") for index in range(max(1, len(gpus) // settings.tp))]
    supervisor = Supervisor()
    try:
        for spec in place_workers(workers, settings, gpus):
            supervisor.add(spec)
        while not stops:
            supervisor.check()
            status.report("heartbeat" if supervisor.not_ready() else "ready")
            time.sleep(0.5)
        supervisor.stop(grace=WORKER_STOP_GRACE)
    finally:
        supervisor.close()


if __name__ == "__main__":
    child.main(run_node)
