"""The shipped recipes, and a model small enough to run one."""

from pathlib import Path

import yaml

from tests.support.checkout import REPOSITORY
from tests.support.layouts import write_tiny

RECIPES = REPOSITORY / "deploy/recipes"


def read_recipe(name):
    return yaml.safe_load((RECIPES / name).read_text())


def write_tiny_v4(folder):
    """Stored as DeepSeek-V4-Pro-0813 is: FP4 experts, FP8 elsewhere, and DSpark with a block of 5."""
    return Path(write_tiny(folder.with_name(f"{folder.name}-parts"), "v4")["model"]).rename(folder)
