"""A deployment inside a Slurm job. The job's first node has the router, and each node has one role's workers."""

import contextlib
import dataclasses
import logging
import os
import subprocess
from collections import deque

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.advertise import address_towards
from twostroke.deploy.cluster import Cluster
from twostroke.deploy.role import Role
from twostroke.deploy.supervisor.process import RoleSpec

log = logging.getLogger(__name__)


class SlurmCluster(Cluster):
    def _prepare(self) -> None:
        settings, nodes = self.settings, job_nodes()
        needed = settings.prefill + settings.decode
        if needed > len(nodes):
            raise UserError(
                f"--prefill {settings.prefill} and --decode {settings.decode} need {needed} nodes, "
                f"but this job has {len(nodes)}; submit it with --nodes={needed}"
            )
        warn_of_few_cpus()
        self._free_nodes = deque(nodes)
        self._node_of: dict[str, str] = {}
        log_dir = os.path.abspath(settings.log_dir or f"twostroke-{os.environ['SLURM_JOB_ID']}-logs")
        advertise = settings.advertise or _own_address(list(nodes.values()))
        self.settings = dataclasses.replace(settings, advertise=advertise, log_dir=log_dir)
        log.info("each process logs to a file in %s", log_dir)

    def _start_workers(self, settings: Settings) -> None:
        counts: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
        for role, count in counts.items():
            for index in range(count):
                self.supervisor.add(self._on_free_node(RoleSpec(role, f"{role}-{index}", settings)), self._move)

    def _on_free_node(self, spec: RoleSpec) -> RoleSpec:
        node = self._node_of[spec.name] = self._free_nodes.popleft()
        log.info("%s runs on %s", spec.name, node)
        step = ["--nodes=1", "--ntasks=1", f"--nodelist={node}", f"--job-name={spec.name}"]
        whole_node = ["--overlap", "--whole", "--cpu-bind=none", "--export=ALL"]
        return dataclasses.replace(spec, srun=("srun", *step, *whole_node), program="twostroke.deploy.slurm.node")

    def _move(self, spec: RoleSpec) -> RoleSpec:
        """A node restarts its own workers, so here the node itself failed. A spare goes first, if the job has one."""
        self._free_nodes.append(self._node_of[spec.name])
        return self._on_free_node(spec)


def warn_of_few_cpus() -> None:
    """Slurm gives a task one CPU unless asked for more, however many GPUs it has."""
    cpus = os.environ.get("SLURM_CPUS_ON_NODE")
    needed = max(int(os.environ.get("SLURM_GPUS_ON_NODE", 0)), 1) + 2  # each rank, the router and the detokenizer
    if cpus and int(cpus) < needed:
        log.warning("%d busy processes will share this node's %s CPUs; ask sbatch for --cpus-per-task", needed, cpus)


def job_nodes() -> dict[str, str]:
    """The addresses of this job's nodes by name, this node first."""
    if "SLURM_JOB_NODELIST" not in os.environ:
        raise UserError("--slurm works only inside a Slurm job; submit deploy/slurm/serve.sbatch with sbatch")
    command = [
        "sinfo",
        "--all",
        "--noheader",
        "--Node",
        f"--nodes={os.environ['SLURM_JOB_NODELIST']}",
        "--format=%N %o",
    ]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"cannot list the job's nodes: {error}") from None
    if result.returncode:
        raise UserError(f"cannot list the job's nodes: {' '.join(result.stderr.split())}")
    pairs = [line.split() for line in result.stdout.splitlines()]
    pairs.sort(key=lambda pair: pair[0] != os.environ.get("SLURMD_NODENAME"))
    return dict(pairs)


def _own_address(nodes: list[str]) -> str | None:
    """The route to another node is the better witness, since many hosts resolve their own name to loopback."""
    for node in reversed(nodes):
        with contextlib.suppress(UserError):
            if address := address_towards(node):
                return address
    if len(nodes) > 1:
        raise UserError(f"cannot tell which address of this node reaches {nodes[-1]}; name it with --advertise")
    return None
