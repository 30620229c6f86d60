"""The last step of `ray up`, on the head: wait for the nodes, leave `twostroke serve` running, and show its URL.

python -m twostroke.deploy.ray.up MODEL [flags of twostroke serve]
python -m twostroke.deploy.ray.up --stop
"""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from twostroke.cluster import files
from twostroke.cluster.errors import USER_ERROR_STATUS, UserError

STATE = Path("~/.twostroke").expanduser()
LOG, PID = STATE / "serve.log", STATE / "serve.pid"
# `stop_server` knows the servers of earlier versions by the same pid file and command, so neither may change.
SERVE = [sys.executable, "-P", "-m", "twostroke.cli.main", "serve", "--ray", "auto"]
NODE_WAIT = 1800  # seconds; each node installs torch first


def stop_server() -> None:
    """Drain the server of an earlier `ray up`, if it still runs."""
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        server = psutil.Process(int(PID.read_text()))
        if server.cmdline()[1 : len(SERVE)] == SERVE[1:]:  # not some other process that has got its pid
            print("Stopping the running server", flush=True)
            server.terminate()
            while server.is_running() and server.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)


def wait_for_nodes() -> None:
    """Placed any earlier, the workers would crowd onto the first nodes to join."""
    import ray  # stopping a server must not depend on Ray

    from twostroke.deploy.ray.actors import connect

    node_types = files.read_yaml("~/ray_bootstrap_config.yaml")["available_node_types"]
    expected = 1 + sum(node_type.get("min_workers", 0) for node_type in node_types.values())
    deadline, shown = time.monotonic() + NODE_WAIT, 0
    with connect("auto"):
        while (joined := sum(node["Alive"] for node in ray.nodes())) < expected:
            if joined != shown:
                print(f"{joined} of {expected} nodes have joined; `ray monitor` shows the rest setting up", flush=True)
                shown = joined
            if time.monotonic() > deadline:
                print(f"Going on with {joined} nodes", flush=True)
                return
            time.sleep(1)


def start_server(arguments: list[str]) -> int:
    STATE.mkdir(exist_ok=True)
    with open(LOG, "wb") as log:
        server = subprocess.Popen(
            [*SERVE, *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    PID.write_text(str(server.pid))
    shown = ""
    with open(LOG, errors="replace") as log_text:
        while "/v1/chat/completions" not in shown:  # the banner ends with a curl line
            time.sleep(0.25)
            status, new = server.poll(), log_text.read()
            print(new, end="", flush=True)
            if status is not None:
                return status or 1
            shown = shown[-100:] + new
    print(f"The log goes on in {LOG} on the head")
    return 0


def main(arguments: list[str]) -> int:
    stop_server()
    if arguments == ["--stop"]:
        return 0
    try:
        wait_for_nodes()
    except UserError as error:
        print(f"twostroke: {error}", file=sys.stderr)
        return USER_ERROR_STATUS
    return start_server(arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
