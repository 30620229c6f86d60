"""The GPU checks on a host without a network, and without `make`. docs/gpu.md says what they cover.

wheels   Where there is a network: gather the server's packages into build/wheels.
test     On the GPU host: run tests/gpu. Further arguments go to pytest.
bench    On the GPU host: run the benchmark. Further arguments go to it.

The host's own environment is left as it is: the wheels are unpacked under build/, and come first on the path.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS, SITE, TREE = (ROOT / "build" / name for name in ("wheels", "gpu/site", "gpu/tree"))
# These are large or tied to one another, and a host that runs models has them. Numba is for the CPU's kernels.
ON_THE_HOST = {"torch", "numpy", "transformers", "tokenizers", "safetensors", "huggingface_hub", "numba"}
TESTS = ("pytest", "pytest-timeout", "pytest-xdist")
GLIBC = range(17, 36)  # minor versions; the newest is Ubuntu 22.04's
SECONDS, GRACE_SECONDS = 450, 10  # with the two graces, under eight minutes
TEST_SECONDS = 180  # for one test, which may have to compile every kernel
MOST_JOBS = 6  # each holds several GB of the GPU's memory


def read_project() -> dict:
    return tomllib.loads((ROOT / "pyproject.toml").read_text())


def pip(*arguments: object) -> None:
    if status := subprocess.call([sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, arguments)]):
        sys.exit(status)


def gather_wheels(python: str, machine: str) -> None:
    needed = read_project()["project"]["dependencies"]
    wanted = [each for each in needed if re.split(r"[^\w.-]", each)[0] not in ON_THE_HOST]
    platforms = [f"--platform={name}_{machine}" for name in ("manylinux2014", *(f"manylinux_2_{n}" for n in GLIBC))]
    for folder in (WHEELS, SITE):
        shutil.rmtree(folder, ignore_errors=True)
    pip("download", "-q", "--only-binary=:all:", "--python-version", python, *platforms, "-d", WHEELS, *wanted, *TESTS)
    sizes = [wheel.stat().st_size for wheel in WHEELS.iterdir()]
    print(f"{len(sizes)} wheels for Python {python} on {machine}, {sum(sizes) / 2**20:.0f} MiB, in {WHEELS}")


def prepare() -> dict[str, str]:
    """The environment in which this checkout runs as the installed package."""
    shutil.rmtree(TREE, ignore_errors=True)
    (package := TREE / "twostroke").mkdir(parents=True)
    (package / "__init__.py").touch()
    for folder in read_project()["tool"]["setuptools"]["package-dir"].values():
        (package / folder).symlink_to(ROOT / folder)
    wheels, listing = sorted(WHEELS.glob("*.whl")), SITE / "wheels.txt"
    names = "\n".join([sys.version, *(wheel.name for wheel in wheels)])
    if not listing.exists() or listing.read_text() != names:
        shutil.rmtree(SITE, ignore_errors=True)
        if wheels:
            print(f"unpacking {len(wheels)} wheels", flush=True)
            quiet = "-q", "--root-user-action=ignore"
            pip("install", *quiet, "--no-index", "--no-deps", "--no-compile", "--target", SITE, *wheels)
            listing.write_text(names)
    path = os.pathsep.join(filter(None, [str(TREE), str(SITE), os.environ.get("PYTHONPATH")]))
    return {"TRITON_INTERPRET": "0"} | os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}


def run(arguments: list[str], seconds: float) -> int:
    """When time is up it is interrupted, so that it reports what it has. Nothing that it started outlives it."""
    process = subprocess.Popen([sys.executable, "-P", *arguments], cwd=ROOT, env=prepare(), process_group=0)
    try:
        return process.wait(seconds)
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
        if isinstance(reason, subprocess.TimeoutExpired):
            print(f"\nstopping after {seconds:g} s; --seconds allows more", flush=True)
        process.send_signal(signal.SIGINT)
        return 1
    finally:
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, ending)


def pytest_arguments(given: list[str]) -> list[str]:
    jobs = max(min(len(os.sched_getaffinity(0)) // 2, MOST_JOBS), 1)
    # No signal interrupts a wait for the GPU, so a thread ends the test's process, just after its stacks are printed.
    limits = [f"--timeout={TEST_SECONDS}", "--timeout-method=thread", "-o", f"faulthandler_timeout={TEST_SECONDS - 5}"]
    in_order = ["-n", str(jobs), "--dist=load", "--maxschedchunk=1"]
    places = ["--confcutdir=tests/gpu", "-o", "testpaths=tests/gpu", "-p", "no:cacheprovider"]
    return ["-m", "pytest", "-v", "--tb=short", "--durations=10", *limits, *in_order, *places, *given]


def main() -> int:
    usage = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = argparse.ArgumentParser(description=__doc__, **usage)
    commands = parser.add_subparsers(dest="command", required=True)
    wheels = commands.add_parser("wheels")
    wheels.add_argument("--python", default="3.12", help="the GPU host's version (default: %(default)s)")
    wheels.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"], help="its `uname -m`")
    for name in ("test", "bench"):
        commands.add_parser(name, add_help=False, **usage).add_argument("--seconds", type=float, default=SECONDS)
    options, rest = parser.parse_known_args()
    if options.command == "wheels":
        parser.parse_args()  # which refuses the rest
        gather_wheels(options.python, options.machine)
        return 0
    arguments = pytest_arguments(rest) if options.command == "test" else ["-m", "twostroke.bench.gpu", *rest]
    return run(arguments, options.seconds)


if __name__ == "__main__":
    sys.exit(main())
