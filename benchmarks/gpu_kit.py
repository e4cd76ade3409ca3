"""`make gpu-kit`: download what `make gpu-check` needs on a GPU machine with no network.

Such a machine usually has a large environment for machine learning already. The kit holds only the wheels that it is
likely to lack, so that the kit and the source tree together stay small enough to copy there.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

CARRIED = ("llvmlite", "optuna", "platformdirs", "webencodings")
"""Of our dependencies. llvmlite is often there, but in the version that Numba asks for."""
CARRIED_FOR_OPTUNA = ("colorlog",)
"""optuna also declares SQLAlchemy and alembic, which studies in memory never import."""
EXPECTED = (
    *("cloudpickle", "jinja2", "matplotlib", "ml-dtypes", "numpy", "opt-einsum", "pandas", "rich", "scikit-learn"),
    *("scipy", "threadpoolctl", "typer", "xxhash", "cuda-bindings", "cuda-core", "cuda-pathfinder"),
)
"""Our dependencies that the machine must have by itself."""

_PLATFORMS = ("manylinux_2_28", "manylinux2014")


def dependencies() -> dict[str, str]:
    """The project's requirements, by the names of their packages."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return {re.split(r"[^\w-]", each)[0]: each for each in project["dependencies"]}


def download(folder: Path, python_version: str, processor: str) -> None:
    for stale in folder.glob("*.whl"):  # Two versions of one package would stop the whole installation.
        stale.unlink()
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--dest", str(folder), "--python-version", python_version]
    command += [f"--platform={platform}_{processor}" for platform in _PLATFORMS]
    command += [*(dependencies()[name] for name in CARRIED), *CARRIED_FOR_OPTUNA]
    if subprocess.run(command).returncode:
        sys.exit(f"error: pip could not download the kit for Python {python_version} on {processor}")


def tree_bytes() -> int:
    """The size of all the files that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")
    return sum(path.stat().st_size for path in map(ROOT.joinpath, names) if path.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python-version", default="3.12", help="that of the GPU machine")
    parser.add_argument("--processor", default="x86_64", help="that of the GPU machine")
    parser.add_argument("--limit", type=float, default=64, help="the MiB that the tree and the kit may take together")
    given = parser.parse_args()

    download(given.folder, given.python_version, given.processor)
    kit, tree = sum(wheel.stat().st_size for wheel in given.folder.glob("*.whl")) / 2**20, tree_bytes() / 2**20
    print(f"The kit in {given.folder} takes {kit:.1f} MiB, and with the tree {kit + tree:.1f} of {given.limit:g} MiB.")
    if kit + tree > given.limit:
        sys.exit("error: that is too much; remove or ignore the tree's largest untracked files")


if __name__ == "__main__":
    main()
