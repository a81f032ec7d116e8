"""Environments that hold raywei's declared dependencies and nothing else, made without a network."""

import importlib.metadata
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from testkit.helpers import run

REPOSITORY = Path(__file__).parents[2]


def required_distributions(requirements, extras=("",), found=None):
    found = {} if found is None else found
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            distribution = importlib.metadata.distribution(requirement.name)
            if (key := (distribution.name, *sorted(requirement.extras))) not in found:
                found[key] = distribution
                required_distributions(distribution.requires or (), ("", *requirement.extras), found)
    return found


class Environment:
    """A virtual environment whose packages are links to this one's. It cannot import the working tree."""

    def __init__(self, folder, *extras, more=(), without=None):
        self.folder, self.python = folder, folder / "bin/python"
        venv.create(folder, symlinks=True)
        project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
        declared = project["dependencies"] + [one for name in extras for one in project["optional-dependencies"][name]]
        declared = [one for one in (*declared, *more) if Requirement(one).name != without]
        (packages,) = folder.glob("lib/*/site-packages")
        for distribution in required_distributions(declared).values():
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__", *os.listdir(packages)}:
                (packages / name).symlink_to(distribution.locate_file(name))

    def install(self, wheel):
        """pip checks that the dependencies are met, since it can fetch none."""
        run([sys.executable, "-m", "pip", "--python", self.python, "install", "--no-index", wheel], env=variables())
        return self

    def run(self, program, *arguments, wrapper=(), **more_variables):
        command = [*wrapper, self.folder / "bin" / program, *map(str, arguments)]
        return run(command, cwd=self.folder, env=variables() | {n: str(v) for n, v in more_variables.items()})


def variables():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def build_wheel(source, folder):
    run([sys.executable, "-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", "-w", folder, source])
    (wheel,) = folder.glob("raywei-*.whl")
    return wheel


@pytest.fixture(scope="package")
def wheel(tmp_path_factory):
    return build_wheel(REPOSITORY, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="package")
def installed(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("installed")).install(wheel)


@pytest.fixture
def git_url(tmp_path):
    """Of a repository whose one commit has the working tree's files, less those that git ignores."""
    git = ["git", f"--git-dir={tmp_path / 'raywei.git'}", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "--quiet", "--bare"], check=True)
    for arguments in (["add", "."], ["commit", "--quiet", "--message=raywei"]):
        subprocess.run([*git, "--work-tree=.", *arguments], cwd=REPOSITORY, check=True)
    return f"git+file://{tmp_path / 'raywei.git'}"
