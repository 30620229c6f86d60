"""Starts a worker's executor and its KV connectors, for one rank or several."""

from twostroke.cluster import status
from twostroke.cluster.settings import Settings
from twostroke.engine.executor.connector import open_connector
from twostroke.engine.executor.data_parallel import DataParallelExecutor
from twostroke.engine.executor.tensor_parallel import TensorParallelExecutor
from twostroke.engine.executor.tiers import open_tiers
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.plan import Executor
from twostroke.engine.runner.warmup import warm_up

__all__ = ["load_executor", "open_connector", "open_tiers", "start_executor"]


def load_executor(settings: Settings) -> Executor:
    if settings.tp == 1:
        return load_runner(settings)
    return (DataParallelExecutor if settings.dp_attention else TensorParallelExecutor).start(settings)


def start_executor(settings: Settings) -> Executor:
    with status.phase("loading"):
        executor = load_executor(settings)
    with status.phase("warming up"):
        warm_up(executor)
    return executor
