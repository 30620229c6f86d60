"""Hosts made of namespaces, on one bridge. The test process is the site: the user's laptop, or Slurm's controller."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import psutil

from tests.support.clusters import is_running, wait_for

HOME = "/run/home"  # each host has a /run of its own
SITE_ADDRESS = "10.77.0.254"
IPV6_SUBNET = "fd77::/64"
HOST_NAMES = ["host1", "host2", "host3", "host4"]
ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": HOME,
    "TMPDIR": "/run/tmp",
    "LANG": "C.UTF-8",
    "HF_HUB_OFFLINE": "1",
}


def run(*command, check=True, timeout=300, **options):
    options = {"env": ENVIRONMENT, "stdin": subprocess.DEVNULL} | options
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert not check or result.returncode == 0, f"{command}:\n{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    return result


def prepare_site():
    """Refuses to go on anywhere but inside isolate.sh."""
    assert os.environ.get("TWOSTROKE_ISOLATED"), (
        "run these tests through `make test-ray`, `test-slurm` or `test-recipe`"
    )
    assert not run("ip", "route", "show", "default").stdout and not run("ip", "-6", "route", "show", "default").stdout

    names = "".join(f"10.77.0.{number} {name}\n" for number, name in enumerate(HOST_NAMES, start=1))
    replacements = {
        "/etc/hosts": f"127.0.0.1 localhost\n{SITE_ADDRESS} site\n{names}",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files\n",
        "/etc/passwd": re.sub(r"^root:.*", f"root:*:0:0::{HOME}:/bin/bash", Path("/etc/passwd").read_text()),
    }
    for target, text in replacements.items():
        source = Path("/run", Path(target).name)
        source.write_text(text)
        run("mount", "--bind", source, target)
    for folder in (HOME, ENVIRONMENT["TMPDIR"]):
        Path(folder).mkdir()
    run("ip", "link", "add", "name", "switch", "type", "bridge")
    run("ip", "address", "add", f"{SITE_ADDRESS}/24", "dev", "switch")
    run("ip", "address", "add", "fd77::254/64", "dev", "switch", "nodad")
    run("ip", "link", "set", "dev", "switch", "up")


class Host:
    """Has its own network, processes, name, /run and home. It shares every other file, as over NFS."""

    def __init__(self, name):
        self.name, number = name, HOST_NAMES.index(name) + 1
        self.address, self.ipv6 = f"10.77.0.{number}", f"fd77::{number}"
        boot = f"mount -t tmpfs -o mode=755 tmpfs /run && hostname {name} && mkdir {HOME} /run/tmp && echo up"
        namespaces = ["--net", "--pid", "--uts", "--mount", "--mount-proc", "--fork", "--kill-child"]
        command = ["unshare", *namespaces, "bash", "-c", f"{boot}; sleep infinity & wait"]
        self._holder = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=ENVIRONMENT, cwd="/"
        )
        assert self._holder.stdout.readline() == b"up\n"
        self._init = psutil.Process(self._holder.pid).children()[0]
        self.root = Path(f"/proc/{self._init.pid}/root")
        self.home = self.root / HOME.lstrip("/")

        run("ip", "link", "add", "name", name, "type", "veth", "peer", "name", "eth0", "netns", self._init.pid)
        run("ip", "link", "set", "dev", name, "master", "switch", "up")
        self.run("ip", "link", "set", "dev", "lo", "up")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        self.run("ip", "address", "add", f"{self.ipv6}/64", "dev", "eth0", "nodad")
        self.run("ip", "link", "set", "dev", "eth0", "up")

    def run(self, *command, **options):
        return run("nsenter", "--target", self._init.pid, "--net", "--pid", "--uts", "--mount", *command, **options)

    def command_lines(self):
        """Of every process on this host."""
        lines = []
        for process in self._init.children(recursive=True) if is_running(self._init) else []:
            with contextlib.suppress(psutil.Error):
                lines.append(" ".join(process.cmdline()))
        return [line for line in lines if line]

    def process(self, name):
        """The role that a supervisor runs here under this name."""
        for process in self._init.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[-2:] == ["twostroke.deploy.supervisor.child", name]:
                    return process
        return None

    def ranks(self):
        """Those that run here, but for workers' first ones."""
        return sorted(int(found[1]) for line in self.command_lines() if (found := re.search(r"rank_main (\d+)", line)))

    def listening_ports(self):
        """TCP ports, by the pid that this host knows each listener by."""
        lines = self.run("ss", "-Hltnp").stdout.splitlines()
        return [(int(re.search(r"pid=(\d+)", line)[1]), int(line.split()[3].rpartition(":")[2])) for line in lines]

    def bytes_received(self):
        return json.loads(self.run("ip", "-s", "-j", "link", "show", "eth0").stdout)[0]["stats64"]["rx"]["bytes"]

    def power_off(self):
        """The cable goes first, so that no peer hears a connection close."""
        if is_running(self._init):
            run("ip", "link", "delete", "dev", self.name)
            self._init.kill()
            wait_for(lambda: not is_running(self._init), f"{self.name} to go down")
        self._holder.wait()
        self._holder.stdout.close()
