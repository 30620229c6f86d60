"""The lines between ranks. Each case has a process of its own, since a hung ZMQ thread would stop every later test."""

import subprocess
import sys
import threading
import time

import pytest

from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.engine.executor.remote import Ended, Inbox, Line


def connected(network, on_lost=lambda reason: None):
    inbox = Inbox(network)
    line = Line(network, inbox.address, 5.0, on_lost)
    line.send(Ended(7))
    assert inbox.receive(10) == (0, Ended(7))
    return inbox, line


def lose_one(network):
    lost = threading.Event()
    inbox, line = connected(network, lambda reason: lost.set())
    with line._sending:  # as a thread that sends on a busy host: ZMQ tries to connect again meanwhile
        inbox._socket.close()
        time.sleep(0.5)
    assert lost.wait(10)


def close_one(network):
    """It lingers over a message that nobody takes, and tries to connect meanwhile."""
    inbox = Inbox(network)
    inbox._socket.close()
    line = Line(network, inbox.address, 5.0, lambda reason: None)
    line.send(Ended(7))
    line.close()
    time.sleep(1.2)


@pytest.mark.parametrize("end", ["lose_one", "close_one"])
def test_the_end_of_a_line_leaves_the_process_able_to_open_others(end):
    done = subprocess.run([sys.executable, "-P", __file__, end], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    network = Network(Settings())
    globals()[sys.argv[1]](network)
    connected(network)
