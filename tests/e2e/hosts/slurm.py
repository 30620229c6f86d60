"""A real Slurm cluster: munged everywhere, slurmctld on the site and one slurmd on each host."""

import os
import re
import secrets
import sys
from pathlib import Path

from tests.e2e.hosts.site import ENVIRONMENT, run
from tests.e2e.hosts.streams import server_in
from tests.support.checkout import REPOSITORY
from tests.support.clusters import wait_for

CONFIG = """\
ClusterName=test
SlurmctldHost=site
SlurmUser=root
AuthType=auth/munge
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
KillWait=120
NodeName={nodes} CPUs=16
PartitionName=all Nodes={nodes} Default=YES State=UP
# GPU nodes that never boot, for jobs that are only submitted
GresTypes=gpu
NodeName=gpu[1-3] NodeAddr=127.0.0.1,127.0.0.2,127.0.0.3 CPUs=64 RealMemory=512000 Gres=gpu:8 State=DOWN
PartitionName=gpu Nodes=gpu[1-3] State=UP
"""


def start_slurm(folder: Path, hosts):
    """Returns the environment in which Slurm's commands find it."""
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, nodes=",".join(host.name for host in hosts)))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(secrets.token_bytes(128))
    environment = ENVIRONMENT | {"SLURM_CONF": str(folder / "slurm.conf")}

    files = [f"--{name}-file=/run/munge/{name}" for name in ("log", "pid", "seed")]
    for run_there in (run, *(host.run for host in hosts)):
        run_there("mkdir", "-p", "/run/munge", "/run/slurm-state", "/run/slurm-spool")
        run_there("munged", "--force", f"--key-file={key}", *files)
    run("slurmctld", env=environment)
    for host in hosts:
        host.run("slurmd", env=environment)

    def all_idle():
        states = run("sinfo", "-h", "-N", "-p", "all", "-o", "%T", env=environment, check=False).stdout.split()
        return states == ["idle"] * len(hosts)

    wait_for(all_idle, lambda: "Slurm's nodes:\n" + (folder / "slurmctld.log").read_text(), interval=0.5)
    return environment


class Job:
    def __init__(self, slurm, script, *arguments, sbatch=(), env=None):
        self.folder, self.env = slurm.folder, slurm.env
        command = ["sbatch", "--parsable", *sbatch, REPOSITORY / "deploy/slurm" / script, *arguments]
        self.id = run(*command, env=self.env | (env or {}), cwd=self.folder).stdout.strip()
        self.logs = self.folder / f"twostroke-{self.id}-logs"

    def output(self):
        return "".join(path.read_text() for path in self.folder.glob(f"twostroke-*{self.id}.out"))

    def all_logs(self):
        return self.output() + "".join(path.read_text() for path in self.logs.glob("*.log"))

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", run("scontrol", "show", "job", self.id, env=self.env).stdout)[1]

    def signal(self, name):
        run("scancel", "--batch", f"--signal={name}", self.id, env=self.env)

    def has_ended(self):
        return self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING")

    def wait_until_ended(self, timeout=400):
        wait_for(self.has_ended, self.all_logs, timeout=timeout, interval=0.5)
        return self.field("ExitCode")

    def wait_until_serving(self):
        wait_for(lambda: server_in(self.output()) or self.has_ended(), self.all_logs, timeout=400, interval=0.5)
        assert server_in(self.output()), self.all_logs()
        return server_in(self.output())


class Slurm:
    def __init__(self, folder, hosts):
        self.folder, self.hosts = folder, hosts
        self.env = start_slurm(folder, hosts)
        # As in a shell where the environment is active, with the user's usual caches.
        self.env |= {"PATH": f"{Path(sys.executable).parent}:{self.env['PATH']}", "HOME": os.environ["HOME"]}
        self.env |= {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ}

    def leftovers(self):
        return [line for host in self.hosts for line in host.command_lines() if re.search("twostroke|srun", line)]
