"""A deployment inside a Slurm job. Each node has one role's workers, or some of one worker's ranks."""

import contextlib
import dataclasses
import logging
import os
import subprocess

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.advertise import address_towards
from twostroke.deploy.cluster import Cluster
from twostroke.deploy.gpus import usable_gpus
from twostroke.deploy.role import WORKER_ROLES, hosts_of_worker
from twostroke.deploy.supervisor.process import RoleSpec

log = logging.getLogger(__name__)


class SlurmCluster(Cluster):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._nodes: list[str] = []  # those that have failed come last
        self._failed: set[str] = set()
        self._spanning: dict[str, list[str]] = {}  # a worker's name, and those of its rank hosts
        self._unstarted: dict[str, RoleSpec] = {}  # workers that wait for their rank hosts' addresses

    def _prepare(self) -> None:
        settings, nodes = self.settings, job_nodes()
        self._gpus = len(usable_gpus(settings))
        if (needed := nodes_needed(settings, self._gpus)) > len(nodes):
            spans = {
                role: hosts_of_worker(settings, role, self._gpus) for role in WORKER_ROLES if getattr(settings, role)
            }
            why = "".join(f", at {hosts} for a {role} worker" for role, hosts in spans.items() if hosts > 1)
            raise UserError(
                f"--prefill {settings.prefill} and --decode {settings.decode} need {needed} nodes{why}, "
                f"but this job has {len(nodes)}; submit it with --nodes={needed}"
            )
        warn_of_few_cpus()
        self._nodes = list(nodes)
        log_dir = os.path.abspath(settings.log_dir or f"twostroke-{os.environ['SLURM_JOB_ID']}-logs")
        advertise = settings.advertise or _own_address(list(nodes.values()))
        self.settings = dataclasses.replace(settings, advertise=advertise, log_dir=log_dir)
        log.info("each process logs to a file in %s", log_dir)

    def _other_hosts(self) -> list[str]:
        return self._nodes[1:]

    def _start_on(self, host: str, spec: RoleSpec) -> None:
        log.info("%s runs on %s", spec.name, host)
        self.supervisor.add(_on_node(spec, host), self._move)

    def _start_workers(self, settings: Settings) -> None:
        nodes = iter(self._nodes)
        for role in WORKER_ROLES:
            for name in (f"{role}-{index}" for index in range(getattr(settings, role))):
                worker = _on_node(RoleSpec(role, name, settings), next(nodes))
                log.info("%s runs on %s", name, worker.node)
                others = [f"{name}-ranks-{index}" for index in range(1, hosts_of_worker(settings, role, self._gpus))]
                if others:
                    self._spanning[name], self._unstarted[name] = others, worker
                else:
                    self.supervisor.add(worker, self._move, self._on_spare_node)
                for other in others:
                    self._start_on(next(nodes), RoleSpec("ranks", other, settings))

    def tend(self) -> list[str]:
        """A rank host that was started again has a new address, which its worker must be given."""
        addresses = self.supervisor.addresses()
        for name, others in self._spanning.items():
            if all(other in addresses for other in others):
                rank_hosts = tuple(addresses[other] for other in others)
                if worker := self._unstarted.get(name):
                    settings = dataclasses.replace(worker.settings, rank_hosts=rank_hosts)
                    self.supervisor.add(dataclasses.replace(worker, settings=settings), self._move)
                    del self._unstarted[name]
                self.supervisor.change(name, rank_hosts=rank_hosts)
        return super().tend() + list(self._unstarted)

    def _free_nodes(self) -> list[str]:
        """Routers and detokenizers run beside anything."""
        specs = (*self.supervisor.specs(), *self._unstarted.values())
        taken = {spec.node for spec in specs if spec.role in (*WORKER_ROLES, "ranks")}
        return [node for node in self._nodes if node not in taken]

    def _move(self, spec: RoleSpec) -> RoleSpec:
        """A node restarts its own roles, so here the node itself failed. A spare goes first, if the job has one."""
        self._failed.add(spec.node)
        self._nodes.sort(key=spec.node.__eq__)
        if spec.role in (*WORKER_ROLES, "ranks"):
            node = next(iter(self._free_nodes()), spec.node)
        else:
            fellows = [
                other.node or os.environ.get("SLURMD_NODENAME")
                for other in self.supervisor.specs()
                if other.role == spec.role
            ]
            node = min(self._nodes, key=lambda node: (node in self._failed, node == spec.node, fellows.count(node)))
        log.info("%s runs on %s", spec.name, node)
        return _on_node(spec, node)

    def _on_spare_node(self, spec: RoleSpec) -> RoleSpec | None:
        return next((_on_node(spec, node) for node in self._free_nodes() if node not in self._failed), None)


def nodes_needed(settings: Settings, gpus: int) -> int:
    """On nodes with that many GPUs each."""
    return sum(getattr(settings, role) * hosts_of_worker(settings, role, gpus) for role in WORKER_ROLES)


def _on_node(spec: RoleSpec, node: str) -> RoleSpec:
    step = ["--nodes=1", "--ntasks=1", f"--nodelist={node}", f"--job-name={spec.name}"]
    whole_node = ["--overlap", "--whole", "--cpu-bind=none", "--export=ALL"]
    return dataclasses.replace(
        spec, srun=("srun", *step, *whole_node), node=node, program="twostroke.deploy.slurm.node"
    )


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
