"""A tiny model's four processes, started one by one, so that each case can have a router with unused memory."""

import contextlib
import itertools
import json
import string
import subprocess
import tempfile
from pathlib import Path

import psutil
from tokenizers import pre_tokenizers

from tests.support.clusters import START_DEADLINE, TWOSTROKE, Server, as_flags, wait_for

CONTEXT = 16_384
VOCABULARY = 4200  # enough for the longest logit_bias
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
LETTER, STRAY_BYTE = (3 + _BYTES.index(character) for character in "a\xa1")
LONGEST_TOKEN = 3 + 256 + 5  # 64 spaces


def write_model_with_words(folder, size, context):
    """After the bytes, its vocabulary has runs of 2 to 64 spaces, and then made-up words."""
    from tests.support.tiny import write_model

    write_model(folder, vocab_size=size, max_position_embeddings=context)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    runs, vocabulary = ["Ġ" * 2**power for power in range(7)], tokenizer["model"]["vocab"]
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    vocabulary |= zip(itertools.chain(runs[1:], words), range(len(vocabulary), size))
    tokenizer["model"]["merges"] = [[run, run] for run in runs[:-1]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


class Cluster(Server):
    def __init__(self, folder, vocabulary, context):
        super().__init__(None, write_model_with_words(folder / "model", vocabulary, context))
        self.folder, self.processes = folder, {}

    def start(self, role, **settings):
        settings |= {"router": f"ipc://{self.folder}/router", "draft": "none", "threads": 1, "kv_tokens": 2**18}
        with open(self.folder / "log", "ab") as log:
            command = [*TWOSTROKE, role, self.model_name, *as_flags(settings)]
            self.processes[role] = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def stop(self, role):
        if process := self.processes.pop(role, None):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
            process.wait(120)

    def renew_router(self):
        self.stop("router")
        published = self.folder / "address.json"
        published.unlink(missing_ok=True)
        self.start("router", port=0, address_file=published, drain_timeout=0)

        def joined():
            assert not self.dead(), f"{self.dead()} ended:\n{(self.folder / 'log').read_text()[-5000:]}"
            if published.exists():
                self.url = json.loads(published.read_text())["url"]
                return len(self.workers()) == 3

        wait_for(joined, "the workers to join", START_DEADLINE)

    def dead(self):
        return [role for role, process in self.processes.items() if process.poll() is not None]

    def cpu_seconds(self, role):
        """Its own, and those of its descendants, living or not."""
        process, descendants = self.processes[role], 0.0
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                descendants += sum(child.cpu_times()[:4])
        times = process.cpu_times()
        return times.user + times.system, descendants + times.children_user + times.children_system


@contextlib.contextmanager
def running_cluster(vocabulary, context):
    with tempfile.TemporaryDirectory(prefix="twostroke-") as folder:
        cluster = Cluster(Path(folder), vocabulary, context)
        try:
            for role in ("detokenizer", "prefill", "decode"):
                cluster.start(role)
            yield cluster
        finally:
            for role in list(cluster.processes):
                cluster.stop(role)
