"""The bundle's installer, with no network. One small wheel stands in for ours; `make offline-trial` takes them all."""

import ensurepip
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.deploy.containers import REPOSITORY
from tests.deploy.namespaces import require_namespaces

WHEEL = {
    "stand_in.py": "def main():\n    print('it runs')\n",
    "wardround-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: wardround\nVersion: 1.0\n",
    "wardround-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "wardround-1.0.dist-info/entry_points.txt": "[console_scripts]\nwardround = stand_in:main\n",
    "wardround-1.0.dist-info/RECORD": "",
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    require_namespaces()
    wheels, folder = tmp_path_factory.mktemp("wheels"), tmp_path_factory.mktemp("dist")
    pips = [*Path(ensurepip.__file__).parent.glob("_bundled/pip-*"), *Path("/usr/share/python-wheels").glob("pip-*")]
    shutil.copy(pips[0], wheels)
    with zipfile.ZipFile(wheels / "wardround-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in WHEEL.items():
            wheel.writestr(name, text)
    pack = ["sh", REPOSITORY / "deploy" / "bundle" / "pack.sh", wheels, folder]
    subprocess.run(pack, env=os.environ | {"PYTHON": sys.executable}, check=True)
    [made] = folder.iterdir()
    return made


def install(bundle, folder, **variables):
    environment = {"PATH": os.defpath, "PYTHON": sys.executable} | variables
    command = [shutil.which("unshare"), "--net", "sh", bundle, folder]
    return subprocess.run(command, env=environment, capture_output=True, text=True, umask=0o077)


def test_it_installs_with_no_index_whatever_pips_settings_and_for_every_user(bundle, tmp_path):
    folder = tmp_path / "a folder"
    done = install(bundle, folder, PIP_TARGET=str(tmp_path / "elsewhere"))
    assert (done.returncode, done.stderr) == (0, "")
    [program] = folder.glob("bin/wardround")
    assert program.stat().st_mode & 0o777 == 0o755
    assert subprocess.check_output([program], text=True) == "it runs\n"
    assert len(list(folder.glob("share/wardround/*.service"))) == 2
    assert not list(folder.rglob("*.whl"))

    program.unlink()
    assert install(bundle, folder).returncode == 0
    assert program.exists(), "an upgrade replaces a program of the same version too"


def test_a_damaged_copy_another_python_and_a_folder_in_use_are_refused_before_anything_is_written(bundle, tmp_path):
    cut_short, folder = tmp_path / "cut-short.run", tmp_path / "new"
    cut_short.write_bytes(bundle.read_bytes()[:-1000])
    refusals = {
        "damaged": install(cut_short, folder),
        "needs Python 3.": install(bundle, folder, PYTHON="absent"),
        "holds something else": install(bundle, tmp_path),
    }
    for words, done in refusals.items():
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    assert list(tmp_path.iterdir()) == [cut_short]
