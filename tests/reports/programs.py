"""Debian's DICOM programs, which share no code with wardround."""

import os
import shutil
import subprocess

import pytest


def require(found, package):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Debian's package {package} is not installed")
    return found


def program(name, package):
    return require(shutil.which(name) or shutil.which(name, path="/usr/sbin"), package)


def _run(*command):
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=60)


def complaints(path):
    """Every error of dciodvfy and dsrdump."""
    verified, dumped = _run(program("dciodvfy", "dicom3tools"), path), _run(program("dsrdump", "dcmtk"), path)
    assert "ComprehensiveSR" in verified.stderr.splitlines(), verified.stderr
    assert dumped.returncode == 0 and "Comprehensive SR Document" in dumped.stdout, dumped.stderr
    # DCMTK says this of every file in UTF-8.
    warnings = [line for line in dumped.stderr.splitlines() if "VR checker does not support" not in line]
    return [line for line in verified.stderr.splitlines() if "Error" in line] + warnings
