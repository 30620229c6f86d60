"""The router and the workers have llguidance's tokenizer loaded before any request, and leave no grammar behind."""

import psutil

from tests.support.clients import Listener
from tests.support.clusters import is_running, start_cluster, wait_for
from tests.support.grammars import LAUNCHER, multiples


def test_launchers_are_there_from_the_start_and_end_with_their_parents(tiny_model):
    with start_cluster(tiny_model, prefill=0, draft="none", kernels="reference") as cluster:
        parents = [psutil.Process(cluster.pid_of(name)) for name in ("router", "decode-0")]
        launchers = [child for parent in parents for child in parent.children() if LAUNCHER in child.cmdline()]
        assert len(launchers) == 2

        assert cluster.complete(guided_choice=["yes", "no"], ignore_eos=False) in ("yes", "no")
        kept = launchers[1].children()
        assert kept
        wait_for(lambda: not launchers[0].children())

        heavy = {"type": "json_schema", "json_schema": {"name": "a", "schema": multiples(16)}}
        listener = Listener(cluster, {"prompt": "a", "n": 2, "response_format": heavy, "ignore_eos": False})
        wait_for(launchers[0].children, "the router's compile", interval=0.005)
        listener.hang_up()
        wait_for(lambda: not launchers[0].children())
        assert launchers[1].children() == kept  # no worker has seen it

        for parent in parents:
            parent.kill()
        wait_for(lambda: not any(map(is_running, launchers + kept)))
