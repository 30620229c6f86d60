"""Real deployments for tests: `twostroke serve` and single roles, as a user starts them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

TWOSTROKE = [sys.executable, "-P", "-m", "twostroke.cli.main"]
START_DEADLINE = 400  # seconds; a first start compiles kernels, perhaps on a busy machine
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, what="the condition", timeout=120, interval=0.05):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what() if callable(what) else what}"
        time.sleep(interval)
    return value


def as_flags(settings):
    """draft_length=3 becomes --draft-length 3, and True a bare flag."""
    flags = []
    for name, value in settings.items():
        if value is not None and value is not False:
            flags += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return flags


def run_cli(*args, env=None, timeout=170):
    """Run a command to its end."""
    command = [*TWOSTROKE, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=os.environ | (env or {}))


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    """The HTTP side of a deployment."""

    def __init__(self, url, model_name, api_key=None):
        self.url, self.model_name, self.api_key = url, str(model_name), api_key

    def request(self, path, body=None, timeout=170):
        """Returns (status, text). With a body it is a POST."""
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        data = None if body is None else json.dumps(body).encode()
        try:
            response = _direct.open(urllib.request.Request(self.url + path, data, headers), timeout=timeout)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def get(self, path):
        """The JSON of a reply that must be a 200."""
        return self.post(path, None)

    def post(self, path, json_body):
        status, text = self.request(path, json_body)
        assert status == 200, f"{path}: {status} {text}"
        return json.loads(text)

    def healthy(self):
        try:
            return self.request("/health", timeout=10)[0] == 200
        except OSError:
            return False

    def complete(self, prompt="Once upon a time", **parameters):
        """A completion's text: greedy and 16 tokens long, unless told otherwise."""
        usual = {"model": self.model_name, "prompt": prompt, "max_tokens": 16, "temperature": 0, "ignore_eos": True}
        return self.post("/v1/completions", usual | parameters)["choices"][0]["text"]

    def client(self, **options):
        import openai

        usual = {"api_key": self.api_key or "none", "max_retries": 0, "timeout": 170}
        return openai.OpenAI(base_url=f"{self.url}/v1", **usual | options)

    def workers(self, role=None, state=None):
        """Entries of /cluster."""
        listed = self.get("/cluster")["workers"]
        return [entry for entry in listed if role in (None, entry["role"]) and state in (None, entry["state"])]

    def metric(self, name, **labels):
        """The sum of the samples of /metrics with this name and these labels."""
        families = text_string_to_metric_families(self.request("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class RunningCluster(Server):
    """`process` is the launcher. `url` and `router` are set once the router has bound them."""

    def __init__(self, model, folder, env=None, command=TWOSTROKE, **settings):
        self.model, self.folder, self.env, self.command = str(model), Path(folder), os.environ | (env or {}), command
        self.env.setdefault("TWOSTROKE_RESPONSE_STORE", str(self.folder / "responses.sqlite"))  # not the user's own
        self.settings = settings
        api_key = settings.get("api_key") or self.env.get("TWOSTROKE_API_KEY")
        super().__init__(None, settings.get("served_model_name") or model, api_key)
        self.router = None
        self.extra_roles = []
        self.address_file = self.folder / "address.json"
        self.process = self._spawn("serve", {"port": 0, "address_file": self.address_file} | settings)

    def _spawn(self, subcommand, settings):
        with open(self.folder / "log", "ab") as log:
            command = [*self.command, subcommand, self.model, *as_flags(settings)]
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.env, cwd=self.folder
            )

    def wait_until_serving(self):
        def serving():
            assert self.process.poll() is None, f"the launcher ended:\n{self.log()}"
            return "\nServing " in self.log()

        wait_for(serving, lambda: f"the cluster to start:\n{self.log()}", START_DEADLINE)
        published = json.loads(self.address_file.read_text())
        self.url, self.router = published["url"], published["router"]
        return self

    def start_role(self, role, **changes):
        """One more role, unsupervised, with the cluster's settings. Returns its Popen; it ends with the cluster."""
        shared = {name: value for name, value in self.settings.items() if name not in ("log_dir", "start_timeout")}
        self.extra_roles.append(self._spawn(role, shared | {"router": self.router} | changes))
        return self.extra_roles[-1]

    def log(self):
        """What every process has printed so far."""
        return (self.folder / "log").read_text(errors="replace")

    def children(self):
        """Every process beneath the launcher, as psutil processes."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def pid_of(self, name):
        """The pid of `router`, `detokenizer`, `prefill-0`, `decode-1`, ...; None between two of its lives."""
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if child.cmdline()[-1:] == [name]:
                    return child.pid
        return None

    def stop(self):
        for processes in ([self.process], self.extra_roles):
            for process in processes:
                process.terminate()
                process.send_signal(signal.SIGCONT)
            for process in processes:
                try:
                    process.wait(60)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()


@contextlib.contextmanager
def start_cluster(model, *, wait=True, env=None, command=TWOSTROKE, **settings):
    """`twostroke serve MODEL` on a free port, with settings under their field names."""
    with tempfile.TemporaryDirectory(prefix="twostroke-test-") as folder:
        cluster = RunningCluster(model, folder, env, command, **settings)
        try:
            yield cluster.wait_until_serving() if wait else cluster
        except BaseException:
            print(cluster.log()[-20_000:], file=sys.stderr)
            raise
        finally:
            cluster.stop()
