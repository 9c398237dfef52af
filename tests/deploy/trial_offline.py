"""`make offline-trial`: from a bundle and an invitation to a finished round, by the four commands of the guide.

The hospital is a user without root, with the system's Python, in a network namespace that reaches only the coordinator.
"""

import json
import os
import pty
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from benchmarks.tiny import write_pictures, write_study
from tests.deploy.containers import REPOSITORY
from tests.deploy.namespaces import Network
from tests.end_to_end.commands import COMMAND, environment
from tests.flower.fleet import eventually
from wardround.model.vit.backbone import backbone_files
from wardround.protocol.study import DEFAULT_BACKBONE

LABELS = ["smooth", "grainy"]
USER = 10001


def commands_of_the_guide():
    guide = (REPOSITORY / "docs" / "guides" / "hospital-it.md").read_text()
    return re.search(r"```sh\n(sh wardround-.*?)```", guide, re.DOTALL)[1].splitlines()


@contextmanager
def running(process):
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)
    assert process.returncode == 0


class Hospital:
    def __init__(self, root, namespace):
        self.home, self._namespace = root / "home", namespace
        self.home.mkdir()
        os.chown(self.home, USER, USER)
        write_pictures(root / "srv" / "scans", LABELS, seed=1)
        namespace.run("mount", "--bind", "--read-only", root / "srv", "/srv")

    def start(self, line, **streams):
        user = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
        command = self._namespace.inside([*user, "sh", "-c", f"cd && exec {line}"])
        return subprocess.Popen(command, env={"HOME": str(self.home), "PATH": "/usr/bin:/bin"}, **streams)

    def type(self, line, answer=b""):
        """At a terminal. Returns what it printed."""
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        process = self.start(line, stdin=terminal, stdout=subprocess.PIPE, text=True)
        printed, _ = process.communicate()
        assert process.returncode == 0, printed
        return printed


def test_four_commands_lead_from_a_bundle_and_an_invitation_to_a_finished_round():
    bundle = max((REPOSITORY / "dist").glob("wardround-*.run"), key=lambda file: file.stat().st_mtime)
    backbone_files(DEFAULT_BACKBONE)
    with ExitStack() as stack:
        # Another user cannot enter pytest's own folders.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        root.chmod(0o755)
        network = stack.enter_context(closing(Network(root / "hosts")))
        hub, settings = network.member("coordinator"), environment({"WARDROUND_STATE": str(root / "coordinator")})

        def at_coordinator(*arguments):
            return subprocess.check_output(hub.inside([*COMMAND, *map(str, arguments)]), env=settings, text=True)

        serve = hub.inside([*COMMAND, "serve", "--public-url", "https://coordinator:8443"])
        stack.enter_context(running(subprocess.Popen(serve, env=settings)))
        eventually((root / "coordinator" / "local.url").exists)
        at_coordinator("study", "create", write_study(root / "study.toml", "skin", LABELS))
        invitation = at_coordinator("invite", "north").splitlines()[0]

        hospital = Hospital(root, network.member("hospital"))
        assert hospital.type("ip route show default") == ""
        shutil.copy(bundle, hospital.home)
        install, add, approve, run = commands_of_the_guide()
        hospital.type(install)
        hospital.type(add.replace("INVITATION", invitation))
        hospital.type(approve, b"y\n")
        stack.enter_context(running(hospital.start(run)))

        eventually(lambda: json.loads(at_coordinator("study", "sites", "--json"))[0]["online"])
        at_coordinator("round", "start", "skin", "north/scans")
        [round_] = json.loads(at_coordinator("round", "list", "skin", "--json"))
        assert (round_["state"], round_["version"]) == ("succeeded", 1)

        at_coordinator("model", "download", "skin", "--with-backbone", "--to", hospital.home / "model")
        case = "/srv/scans/1-72.png"
        [offline] = json.loads(hospital.type(f"~/wardround/bin/wardround predict --model model {case} --json"))
        [online] = json.loads(at_coordinator("predict", f"{root}{case}", "--json"))
        assert offline["classes"][0]["label"] == online["classes"][0]["label"]
