"""`twostroke router | detokenizer | prefill | decode`: one role in the foreground, for systemd or a shell."""

import signal
from collections.abc import Callable

from twostroke.cluster.settings import Settings
from twostroke.deploy.checks import check_settings
from twostroke.deploy.role import Role, run_role

DESCRIPTIONS: dict[Role, str] = {
    "router": "Run the router alone: the HTTP API, and the address that the other roles join.",
    "detokenizer": "Run the detokenizer alone, and join the router at --router.",
    "prefill": "Run one prefill worker, and join the router at --router.",
    "decode": "Run one decode worker, and join the router at --router.",
    "ranks": "Listen on --port, and run ranks of a worker that names this host in --rank-hosts.",
}
LAUNCHER_ONLY = ("ray", "slurm", "log_dir", "start_timeout", "placement_timeout", "ranks_per_host", "workers_per_node")


def role_command(role: Role) -> Callable[..., None]:
    def run(settings: Settings) -> None:
        acceptance = check_settings(settings)
        if settings.synthetic:
            print(f"SYNTHETIC ACCEPTANCE: {acceptance}. For benchmarks only: the text is not the model's.", flush=True)
        # Ctrl-C hands requests on as SIGTERM does.
        signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
        run_role(role, settings)

    run.__doc__ = DESCRIPTIONS[role]
    return run
