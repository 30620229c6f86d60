"""`ray-node.sh stop` across an upgrade. No Ray runs here."""

import os
import subprocess
import sys

import pytest

from tests.support.checkout import REPOSITORY

SERVER = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), sys.exit(0)))
print("serving", flush=True)
time.sleep(600)
"""


def write_package(folder, modules):
    """Returns an environment in which these modules are all of twostroke."""
    for name, source in {"__init__.py": "", **modules}.items():
        path = folder / "twostroke" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_name("__init__.py").touch()
        path.write_text(source)
    return os.environ | {"PYTHONPATH": str(folder)}


def stop(home, python_flags="", env=os.environ):
    python = home / ".twostroke/venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" {python_flags} "$@"\n')
    python.chmod(0o755)
    command = [REPOSITORY / "deploy/ray-node.sh", "stop"]
    return subprocess.run(command, env=env | {"HOME": str(home)}, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(("command", "status"), [("serve --ray auto MODEL", 0), ("serve MODEL", None)])
def test_stop_drains_the_server_of_the_first_release_and_no_other_process(tmp_path, command, status):
    words = [sys.executable, "-P", "-m", "twostroke.cli.main", *command.split()]
    with subprocess.Popen(
        words, env=write_package(tmp_path, {"cli/main.py": SERVER}), stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout.readline() == b"serving\n"
            (tmp_path / ".twostroke").mkdir()
            (tmp_path / ".twostroke/serve.pid").write_text(str(server.pid))
            stop(tmp_path)
            assert server.poll() == status
        finally:
            server.terminate()


def test_the_script_drives_the_package_of_the_first_release(tmp_path):
    released = write_package(tmp_path, {"deploy/ray_up.py": "import sys; print(*sys.argv[1:])"})
    assert stop(tmp_path, "-S", released) == "--stop\n"  # -S hides the installed package
