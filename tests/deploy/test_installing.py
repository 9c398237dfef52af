"""What `make` installs, and on which Pythons."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distributions, packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tests.deploy.containers import REPOSITORY

DEBIAN_12_PYTHON = "3.11.2"
LINES = (REPOSITORY / "constraints.txt").read_text().splitlines()
PINS = {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in LINES) if version}
PYPROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
DEPENDENCIES = [Requirement(text) for text in PYPROJECT["project"]["dependencies"]]


def test_every_installed_package_admits_the_python_of_debian_12():
    needs = {each.name: SpecifierSet(each.metadata.get("Requires-Python", "")) for each in distributions()}
    assert needs
    assert {name: str(python) for name, python in needs.items() if DEBIAN_12_PYTHON not in python} == {}


def test_every_dependency_is_pinned_within_its_range():
    for requirement in DEPENDENCIES:
        assert PINS[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_every_dependency_is_imported_but_for_those_that_torch_and_pydicom_load():
    packages = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    files = [file for package in packages for file in (REPOSITORY / package).rglob("*.py")]
    modules = {module.partition(".")[0] for file in files for module in imported_modules(file)}
    providers = packages_distributions()
    imported = {canonicalize_name(name) for module in modules for name in providers.get(module, [])}
    assert {canonicalize_name(each.name) for each in DEPENDENCIES} - imported == {"onnxscript", "pylibjpeg"}


def steps_of_an_install(folder, system, has_gpu, *settings):
    """Runs the Makefile on a machine whose programs only say how they were called."""
    programs = {"bin/uname": f"echo {system}", "bin/python3": "", "bin/touch": "", ".venv/bin/python": 'echo "ran $*"'}
    if has_gpu:
        programs["bin/nvidia-smi"] = ""
    for name, script in programs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    (folder / "bin" / "echo").symlink_to(shutil.which("echo"))
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY / name, folder)
    command = [shutil.which("make"), "--silent", "install", *settings]
    environment = {"PATH": os.fspath(folder / "bin")}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).splitlines()


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("make"), reason="needs make")
class TestTheCudaDownload:
    def test_linux_with_no_gpu_hears_of_it_before_it_starts(self, tmp_path):
        *notice, install = steps_of_an_install(tmp_path, "Linux", False)
        assert "3 GB" in notice[0] and "TORCH_INDEX=" in notice[-1]
        assert install.startswith("ran -m pip install")

    @pytest.mark.parametrize(("system", "has_gpu"), [("Linux", True), ("Darwin", False)])
    def test_other_machines_do_not(self, tmp_path, system, has_gpu):
        assert len(steps_of_an_install(tmp_path, system, has_gpu)) == 1

    def test_another_index_gives_torch_and_nothing_else(self, tmp_path):
        torch, the_rest = steps_of_an_install(tmp_path, "Linux", False, "TORCH_INDEX=file:///wheels")
        assert torch.endswith("--no-deps --index-url file:///wheels torch")
        assert "--editable" in the_rest and "index" not in the_rest
