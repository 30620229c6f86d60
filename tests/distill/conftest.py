from dataclasses import replace

import pytest
import torch

from tests.support.tiny import write_model
from twostroke.distill.options import Kind, TrainOptions
from twostroke.distill.pipeline import train


@pytest.fixture(autouse=True)
def _keep_torch_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def answered(tmp_path_factory):
    """Options whose work folder has a tiny model's answers to 128 built-in prompts, with auxiliary hidden states."""
    folder = tmp_path_factory.mktemp("distill")
    model = write_model(folder / "model", num_hidden_layers=4)
    sizes = {"num_prompts": 128, "max_tokens": 32, "batch_tokens": 256, "draft_vocab_size": 240}
    options = TrainOptions(str(model), folder / "head", work_dir=folder / "work", threads=1, device="cpu", **sizes)
    train(replace(options, kind=Kind.EAGLE3, part=(1, 1)))
    return options
