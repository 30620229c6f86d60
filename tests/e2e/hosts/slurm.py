"""A real Slurm cluster: munged everywhere, slurmctld on the site and one slurmd on each host."""

import secrets
from pathlib import Path

from tests.e2e.hosts.site import ENVIRONMENT, run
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
