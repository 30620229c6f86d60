"""Ray's configs, the job scripts and the Dockerfile, against the defaults that they meet. No Ray or Slurm runs here."""

import json
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import yaml

from tests.deploy.examples import sbatch_examples
from tests.support.checkout import REPOSITORY
from twostroke.deploy.slurm.cluster import warn_of_few_cpus

DOCKERFILE = (REPOSITORY / "Dockerfile").read_text().replace("\\\n", " ")


def ours_and_defaults(name):
    """A key that a config leaves out takes the default of its provider."""
    config = yaml.safe_load((REPOSITORY / "deploy" / name).read_text())
    defaults = distribution("ray").locate_file(f"ray/autoscaler/{config['provider']['type']}/defaults.yaml")
    return config, yaml.safe_load(defaults.read_text())


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster-aws.yaml"])
def test_no_default_command_of_ray_runs_outside_our_environment(name):
    config, defaults = ours_and_defaults(name)
    commands = {key for key, value in defaults.items() if key.endswith("_commands") and value}
    assert commands and commands <= config.keys()


def test_the_aws_head_gets_what_rays_default_would_install_in_the_environment_that_runs_ray(tmp_path):
    config, defaults = ours_and_defaults("cluster-aws.yaml")
    needed = re.findall(r"pip install '?(\w+)", " ".join(defaults["head_setup_commands"]))
    environment = re.search(r"(?m)^environment=\$HOME/(.*)", (REPOSITORY / "deploy/ray-node.sh").read_text())[1]
    python = tmp_path / environment / "bin/python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\necho "$@"\n')
    python.chmod(0o755)
    script = " && ".join(config["head_setup_commands"])
    only_home = {"HOME": str(tmp_path), "PATH": str(tmp_path)}
    words = subprocess.check_output(["/bin/sh", "-c", script], env=only_home, text=True).split()
    assert words[:3] == ["-m", "pip", "install"] and "boto3" in needed and set(needed) <= set(words)


def test_the_aws_launch_waits_for_an_instance_as_long_as_ray_waits_for_its_ssh():
    constants = distribution("ray").locate_file("ray/autoscaler/_private/constants.py").read_text()
    for_ssh = int(re.search(r'"AUTOSCALER_NODE_START_WAIT_S", (\d+)', constants)[1])
    config, _ = ours_and_defaults("cluster-aws.yaml")
    assert int(re.search(r"--placement-timeout (\d+)", config["head_start_ray_commands"][-1])[1]) > for_ssh


def test_every_sbatch_example_asks_for_memory_and_enough_cpus(monkeypatch, caplog):
    for options, _, _ in sbatch_examples():
        asked = dict(option.split("=") for option in options)
        monkeypatch.setenv("SLURM_GPUS_ON_NODE", asked.get("--gpus-per-node", "0"))
        monkeypatch.setenv("SLURM_CPUS_ON_NODE", asked.get("--cpus-per-task", "1"))
        warn_of_few_cpus()
        assert not caplog.text and "--mem" in asked, options


def test_a_job_of_eight_gpus_and_one_cpu_is_warned(monkeypatch, caplog):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    warn_of_few_cpus()
    assert "10 busy processes" in caplog.text and "--cpus-per-task" in caplog.text


def instruction(name):
    return re.findall(rf"(?m)^{name} (.*)", DOCKERFILE)


def test_the_images_user_is_a_number_that_owns_the_volume():
    (user,), (volume,) = instruction("USER"), instruction("VOLUME")
    uid, name = re.search(r"useradd .*--uid (\d+) (\w+)", DOCKERFILE).groups()
    assert user.partition(":")[0] == uid != "0"
    assert re.search(rf"install -d -o {name} .*{volume}\n", DOCKERFILE)


def test_every_cache_of_the_image_is_in_its_volume():
    """Each library is asked, under the image's variables alone."""
    variables = dict(pair.split("=") for line in instruction("ENV") for pair in line.split())
    ask = """
import json, huggingface_hub.constants as hub, triton.knobs
from twostroke.cluster.files import cache_dir
print(json.dumps([triton.knobs.cache.dir, hub.HF_HUB_CACHE, hub.HF_XET_CACHE, str(cache_dir())]))
"""
    folders = json.loads(subprocess.check_output([sys.executable, "-P", "-c", ask], env=variables))
    (volume,) = instruction("VOLUME")
    assert [folder for folder in folders if not Path(folder).is_relative_to(volume)] == []


@pytest.mark.parametrize(("device", "status"), [("cpu", 0), ("cuda", 0), ("gpu", 2)])
def test_a_misspelt_device_stops_the_build(device, status):
    (check,) = (command for command in instruction("RUN") if command.startswith("case"))
    assert subprocess.run(["/bin/sh", "-c", check], env={"DEVICE": device}, capture_output=True).returncode == status
