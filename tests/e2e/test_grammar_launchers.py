"""The router and the workers have llguidance's tokenizer loaded before any request, and leave no grammar behind."""

import psutil

from tests.support.clusters import is_running, start_cluster, wait_for
from tests.support.grammars import LAUNCHER


def test_launchers_are_there_from_the_start_and_end_with_their_parents(tiny_model):
    with start_cluster(tiny_model, prefill=0, draft="none", kernels="reference") as cluster:
        parents = [psutil.Process(cluster.pid_of(name)) for name in ("router", "decode-0")]
        launchers = [child for parent in parents for child in parent.children() if LAUNCHER in child.cmdline()]
        assert len(launchers) == 2

        fields = {"model": cluster.model_name, "prompt": "a", "extra_body": {"guided_choice": ["yes", "no"]}}
        with cluster.client() as client:
            assert client.completions.create(**fields).choices[0].text in ("yes", "no")
        kept = launchers[1].children()
        assert kept
        for parent in parents:
            parent.kill()
        wait_for(lambda: not any(map(is_running, launchers + kept)))
