"""A checkout of twostroke, run through its own environment."""

from dataclasses import dataclass
from pathlib import Path

from tests.support.clusters import start_cluster

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Checkout:
    name: str
    root: Path

    @property
    def command(self):
        return self.root / ".venv/bin/twostroke"

    def serve(self, model=DEFAULT_MODEL, **settings):
        return start_cluster(model, command=[str(self.command)], served_model_name="model", **settings)
