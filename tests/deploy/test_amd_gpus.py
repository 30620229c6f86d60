"""Which of AMD's GPUs each worker gets."""

from types import SimpleNamespace

import pytest

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy import gpus
from twostroke.deploy.gpus import CUDA, HIP, ROCR, place_workers, usable_gpus
from twostroke.deploy.role import worker_names


@pytest.fixture
def rocm(monkeypatch, tmp_path):
    """A ROCm build of torch. Gives the file that marks it as one."""
    for name in (CUDA, HIP, ROCR):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(gpus, "find_spec", lambda _: SimpleNamespace(origin=str(tmp_path / "__init__.py")))
    (tmp_path / "lib").mkdir()
    (library := tmp_path / "lib" / "libtorch_hip.so").touch()
    return library


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({HIP: "3,5"}, ["3", "5"]),
        ({CUDA: "3,5"}, ["3", "5"]),
        ({ROCR: "6,GPU-4b2c1a9f8d3e6f7a"}, ["0", "1"]),
        ({ROCR: "4,5,6,7", HIP: "2,3"}, ["2", "3"]),
        ({ROCR: "2,3", CUDA: "2,3"}, ["0", "1"]),  # as Slurm sets them
        ({HIP: "1", CUDA: "0,1"}, ["1", "1"]),
    ],
)
def test_each_worker_is_given_its_own(rocm, monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    specs = place_workers(worker_names(1, 1), Settings(), usable_gpus(Settings()))
    assert [spec.environment for spec in specs] == [{HIP: own, CUDA: own} for own in expected]


@pytest.mark.parametrize("variable", [HIP, ROCR])
def test_a_variable_that_hides_every_gpu_is_named(rocm, monkeypatch, variable):
    monkeypatch.setenv(variable, "-1")
    with pytest.raises(UserError, match=f"needs a GPU, but {variable} is '-1'"):
        usable_gpus(Settings(device="cuda"))


def test_without_a_variable_the_driver_is_asked(rocm, monkeypatch, tmp_path):
    for node, minor in enumerate([0, 128, 136, 144]):  # a processor, two GPUs, and one of another container
        (folder := tmp_path / "nodes" / str(node)).mkdir(parents=True)
        (folder / "properties").write_text(f"simd_count {1216 * bool(minor)}\ndrm_render_minor {minor}\n")
    for minor in (128, 136):
        (tmp_path / f"renderD{minor}").touch()
    monkeypatch.setattr(gpus, "AMD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(gpus, "RENDER_DEVICES", tmp_path)
    assert usable_gpus(Settings()) == ["0", "1"]

    rocm.unlink()  # another build of torch can't use them
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(ROCR, "0,1")
    assert usable_gpus(Settings()) == []
