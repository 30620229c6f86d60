"""The `sbatch` lines that the docs and the job scripts show."""

import re

from tests.support.checkout import REPOSITORY, project_files


def sbatch_examples():
    """Each as (the options of sbatch, the script's name, its arguments)."""
    texts = ((REPOSITORY / name).read_text() for name in project_files() if name.endswith((".md", ".sbatch")))
    found = {line for text in texts for line in re.findall(r"sbatch ((?:--\S+ )*)deploy/slurm/(\S+) ([^`\n]*)", text)}
    assert {script for _, script, _ in found} == {path.name for path in REPOSITORY.glob("deploy/slurm/*.sbatch")}
    return [(options.split(), script, arguments.split()) for options, script, arguments in sorted(found)]
