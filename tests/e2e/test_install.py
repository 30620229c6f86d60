"""The installed package, away from the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.checkout import copy_checkout, make_environment, project_files
from tests.support.clusters import start_cluster

NOT_INSTALLED = {"tests", "docs", "scripts", ".ci"}
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    checkout = copy_checkout(tmp_path_factory.mktemp("checkout"))
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=checkout)
    (built,) = checkout.glob("dist/*.whl")
    return built


def test_the_wheel_holds_every_source_and_data_file_and_nothing_else(wheel):
    expected = {
        f"twostroke/{name}" for name in project_files() if "/" in name and name.split("/")[0] not in NOT_INSTALLED
    }
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == expected
    assert "twostroke/kernels/__init__.py" not in packed  # in the checkout it would shadow transformers' `kernels`


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_copy_serves(source, request, tmp_path, tiny_model):
    if source == "git":
        checkout = copy_checkout(tmp_path / "repository")
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
            run("git", *arguments, cwd=checkout)
    requirement = f"git+{checkout.as_uri()}" if source == "git" else request.getfixturevalue("wheel")
    environment = make_environment(tmp_path / "environment")
    python = environment / "bin/python"
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=tmp_path)

    assert str(environment) in run(python, "-c", "import twostroke.engine as e; print(e.__file__)", cwd=tmp_path)
    command = [str(environment / "bin/twostroke")]
    with start_cluster(tiny_model, command=command, prefill=0, kernels="reference") as cluster:
        assert cluster.complete()
        assert "<html" in cluster.request("/")[1]
