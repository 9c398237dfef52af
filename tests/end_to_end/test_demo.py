import json
import re
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.end_to_end.commands import wardround
from tests.end_to_end.conftest import write_site
from tests.flower.fleet import PATIENCE_S, descendants, eventually
from wardround import connect
from wardround.model.version import read_manifest

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


@pytest.fixture(scope="module")
def first_run(data, background, tmp_path_factory):
    """What a demo served, and what was left after Ctrl-C. Its folder's name needs quoting twice over."""
    state = tmp_path_factory.mktemp("demo") / """it's a "state", $HOME; [bold]"""
    demo = background("demo", "--data", data, "--state", state)
    demo.wait_for("\ncurl ")
    access = json.loads((state / "demo.json").read_text())
    with connect(access["url"], access["tokens"]["coordinator"], access["ca_file"]) as client:
        versions = client.versions(access["study"])
    curl = subprocess.run(demo.output.splitlines()[-1], shell=True, capture_output=True, timeout=PATIENCE_S)
    processes = len(demo.family())
    left = demo.end(signal.SIGINT)
    return SimpleNamespace(
        state=state, demo=demo, access=access, versions=versions, curl=curl, processes=processes, left=left
    )


def test_the_demo_makes_the_model_that_the_simulation_makes(first_run, simulated_model):
    [published] = [version for version in first_run.versions if version.published]
    assert published.weights_sha256 == read_manifest(simulated_model).weights_sha256
    assert {result.policy for result in published.domains} == {"standard"}
    assert "policy standard, which is a hospital's default" in first_run.demo.output
    assert "approves the study's terms for its own sites" in first_run.demo.output
    assert set(first_run.access["tokens"]) == {"admin", "coordinator", "clinician"}
    assert stat.S_IMODE((first_run.state / "demo.json").stat().st_mode) == 0o600


@needs_curl
def test_the_printed_curl_command_classifies_a_held_out_case(first_run):
    [label] = re.findall(r"held-out case of south, whose label is (\w+)", first_run.demo.output)
    assert json.loads(first_run.curl.stdout)["label"] == label


def test_ctrl_c_leaves_no_process(first_run):
    assert (first_run.processes, first_run.left, first_run.demo.process.returncode) == (4, [], 0)
    logs = [first_run.demo.output, *(log.read_text() for log in first_run.state.glob("*.log"))]
    assert not [log for log in logs if "Traceback" in log]


def test_the_same_state_resumes_without_repeating_a_round(first_run, data):
    before = (first_run.state / "site-north.log").read_text().count("done in")
    again = wardround("demo", "--data", data, "--state", first_run.state, "--exit")
    assert again.stdout.count("in an earlier run") == 2
    assert (first_run.state / "site-north.log").read_text().count("done in") == before > 0


def test_a_first_site_with_one_class_waits_under_the_chosen_policy_which_a_resumed_demo_keeps(data, tmp_path):
    rng = np.random.default_rng(1)
    write_site(tmp_path / "data" / "east", ["red"], rng, training=12)
    write_site(tmp_path / "data" / "west", ["green", "red"], rng)
    shutil.copy(data / "study.toml", tmp_path / "data")
    demo = "demo", "--data", tmp_path / "data", "--state", tmp_path / "state", "--exit"
    said = wardround(*demo, "--policy", "trusting").stdout
    assert "policy trusting, as --policy asks" in said and "east waits" in said
    options = "--state", tmp_path / "simulation", "--policy", "trusting", "--json"
    simulated = read_manifest(Path(json.loads(wardround("simulate", tmp_path / "data", *options).stdout)["model"]))
    [folder] = (tmp_path / "state").glob("coordinator/models/*/2")
    made = read_manifest(folder)
    assert made.weights_sha256 == simulated.weights_sha256
    assert [(each.domain.site, each.mean_rank > 0) for each in made.domains] == [("east", True), ("west", True)]
    assert "under the policy trusting" in wardround(*demo, "--policy", "strict", status=2).stderr
    again = wardround(*demo).stdout
    assert "policy trusting, as in the earlier run" in again
    assert "Round 2, for east, west, succeeded in an earlier run" in again


def test_the_demos_own_process_starts_without_torch():
    script = "import sys, wardround_cli.demo.study; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_signal_during_the_start_stops_everything(background, tmp_path):
    demo = background("demo", "--state", tmp_path / "state")
    demo.wait_for("synthetic")
    eventually(lambda: descendants("superlink:serve", demo.process.pid))
    assert demo.end(signal.SIGTERM) == []
    assert (demo.process.returncode, "Traceback" in demo.output) == (128 + signal.SIGTERM, False)


def test_bad_data_is_refused_before_anything_starts(data, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text((data / "study.toml").read_text() + '\nlabels = ["red", "green", "bluue"]')
    state = ["--state", tmp_path / "state"]
    unknown = wardround("demo", "--data", data, "--study", study, *state, status=2).stderr
    assert all(word in unknown for word in ("south", "blue", "bluue"))
    assert "absent" in wardround("demo", "--data", tmp_path / "absent", *state, status=2).stderr
    assert not (tmp_path / "state").exists()
