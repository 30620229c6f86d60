"""Finding a model's folder, and reading its config."""

import pytest

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.hub import resolve
from twostroke.cluster.errors import UserError


@pytest.mark.parametrize(
    ("model", "reason"),
    [("./absent", "does not exist"), ("no such name", "neither a folder"), (__file__, "is a file"), ("/", "no config")],
)
def test_a_wrong_model_is_one_line(model, reason):
    with pytest.raises(UserError, match=reason) as refusal:
        resolve(model)
    assert "\n" not in str(refusal.value)


def test_yarn_extends_the_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert Checkpoint(tmp_path, {"max_position_embeddings": 40960, "rope_scaling": rope}, {}).context_length == 131072


@pytest.mark.parametrize("rope", ["yarn", {"type": "yarn", "factor": "4"}])
def test_a_malformed_config_is_named(tmp_path, rope):
    checkpoint = Checkpoint(tmp_path, {"max_position_embeddings": 9, "rope_scaling": rope, "eos_token_id": "</s>"}, {})
    with pytest.raises(UserError, match="rope_scaling"):
        checkpoint.max_model_len(None)
    with pytest.raises(UserError, match="eos_token_id"):
        _ = checkpoint.eos_token_ids
