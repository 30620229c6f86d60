"""Starts a worker's executor and its KV connector, for one rank or several."""

from collections.abc import Callable

from twostroke.cluster.kv_transfer.connector import KVConnector
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.engine.executor.connector import ShardedConnector, open_link
from twostroke.engine.executor.tensor_parallel import TensorParallelExecutor
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.plan import Executor
from twostroke.engine.runner.warmup import warm_up


def start_executor(settings: Settings) -> Executor:
    executor: Executor = load_runner(settings) if settings.tp == 1 else TensorParallelExecutor.start(settings)
    warm_up(executor)
    return executor


def open_connector(settings: Settings, executor: Executor, network: Network, wake: Callable[[], None]) -> KVConnector:
    own = open_link(settings, executor, network, wake)
    return ShardedConnector(own, executor, wake) if isinstance(executor, TensorParallelExecutor) else own
