import json
import os
import subprocess

import pytest

from tests.e2e.agents.task import KEY, MODELS
from tests.support.scripted import scripted_router
from tests.support.toy_tokenizers import write_byte_level


@pytest.fixture(scope="session")
def router(tmp_path_factory, thinking_template):
    assert os.environ.get("TWOSTROKE_ISOLATED"), "run these tests through `make test-agents`"
    assert not subprocess.check_output(["ip", "route"]), "these tests must have no route out"
    folder = write_byte_level(tmp_path_factory.mktemp("model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**18}))
    settings = {"chat_template": str(thinking_template), "tool_call_parser": "hermes", "served_model_name": MODELS}
    with scripted_router(folder, api_key=KEY, **settings) as cluster:
        yield cluster


@pytest.fixture
def model(router):
    """Its script has no answer but those that a test puts into `turns`."""
    router.script, router.turns, router.history = ["UNSCRIPTED"], [], []
    return router
