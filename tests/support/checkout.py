"""A clean copy of the project, and environments to install it into without a network."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]


def project_files():
    """Everything that git tracks or would track."""
    command = ["git", "-c", "safe.directory=*", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=True).stdout.split("\0")
    return [name for name in names if (REPOSITORY / name).is_file()]


def copy_checkout(target):
    for name in project_files():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, target / name)
    return target


def make_environment(folder, run=lambda *command: subprocess.run(command, check=True), root=Path("/")):
    """A new environment that sees this one's packages, but not its editable twostroke. `root` is where `run` runs."""
    run(sys.executable, "-m", "venv", "--without-pip", str(folder))
    folder = root / folder.relative_to("/")
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib") + "\n")
    return folder
