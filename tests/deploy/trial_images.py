"""`make images`: a round between the two images that it has built, each as its user and in its network namespace.

buildah runs them in a chroot. So a read-only root, dropped capabilities and published ports are not tried.
"""

import json
import os
import subprocess
from contextlib import ExitStack, closing, contextmanager

import psutil

from benchmarks.tiny import write_pictures, write_study
from tests.deploy.namespaces import Network
from tests.flower.fleet import eventually

LABELS = ["smooth", "grainy"]
USER = 10001


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


class Container:
    """It has a volume for its state, and the trial's `data` read-only."""

    def __init__(self, target, root, network, **variables):
        image = f"localhost/wardround-{target}"
        self.config = json.loads(buildah("inspect", "--type", "image", image))["Docker"]["config"]
        self.name, self.namespace = buildah("from", "--pull-never", image), network.member(target)
        self.state, self._log = root / target, root / f"{target}.log"
        self.state.mkdir(mode=0o700)
        os.chown(self.state, USER, USER)
        self._options = ["--isolation=chroot", f"--volume={self.state}:/state", f"--volume={root}/data:/data:ro"]
        self._options += [f"--env={name}={value}" for name, value in variables.items()]

    def execute(self, *command, check=True):
        done = subprocess.run(self._inside(command), stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr + self._log.read_text()
        return done

    @contextmanager
    def started(self):
        """Runs the image's own command until its own health check passes, and at the end stops it as engines do."""
        with self._log.open("w") as log:
            engine = subprocess.Popen(self._inside(self.config["Cmd"]), stdout=log, stderr=log)
        try:
            eventually(lambda: engine.poll() is not None or self._is_healthy())
            assert engine.poll() is None, self._log.read_text()
            yield self._main_process(engine)
        finally:
            if engine.poll() is None:
                self._main_process(engine).terminate()
        assert engine.wait(60) == 0, self._log.read_text()

    def close(self):
        buildah("rm", self.name)

    def _is_healthy(self):
        return self.execute(*self.config["Healthcheck"]["Test"][1:], check=False).returncode == 0

    def _main_process(self, engine):
        return next(each for each in psutil.Process(engine.pid).children(recursive=True) if each.name() == "wardround")

    def _inside(self, command):
        return self.namespace.inside(["buildah", "run", *self._options, self.name, "--", *command])


def network_of(process):
    return os.stat(f"/proc/{process.pid}/ns/net").st_ino  # noqa: PTH116


def test_a_site_with_no_backbone_teaches_a_round_and_both_predict(tmp_path):
    write_pictures(tmp_path / "data" / "scans", LABELS, seed=1)
    write_study(tmp_path / "data" / "study.toml", "grain", LABELS, epochs=1)
    with ExitStack() as stack:
        network = stack.enter_context(closing(Network(tmp_path / "hosts")))
        network.member("site")
        hub = Container("coordinator", tmp_path, network, WARDROUND_PUBLIC_URL="https://coordinator:8443")
        stack.callback(hub.close)
        serving = stack.enter_context(hub.started())
        hub.execute("wardround", "study", "create", "/data/study.toml")
        invitation = hub.execute("wardround", "invite", "north").stdout.splitlines()[0]

        site = Container("site", tmp_path, network, WARDROUND_INVITATION=invitation)
        stack.callback(site.close)
        running = stack.enter_context(site.started())
        assert serving.uids().effective == running.uids().effective == USER
        assert len({network_of(each) for each in (serving, running, psutil.Process())}) == 3
        assert site.execute("touch", "/opt/venv/bin/wardround", check=False).returncode

        site.execute("wardround", "site", "add", "/data/scans", "--study", "grain")
        site.execute("wardround", "site", "approve", "--yes", "--policy", "trusting")
        assert not list(site.state.glob("backbones/*"))
        hub.execute("wardround", "round", "start", "grain", "north/scans")
        [round_] = json.loads(hub.execute("wardround", "round", "list", "grain", "--json").stdout)
        assert (round_["state"], round_["version"]) == ("succeeded", 1)
        assert len(list(site.state.glob("backbones/*/model.safetensors"))) == 1

        predict = "wardround", "predict", "/data/scans/1-72.png", "--json"
        site.execute("wardround", "site", "model", "--to", "/state/own")
        for done in hub.execute(*predict), site.execute(*predict, "--model", "/state/own"):
            assert json.loads(done.stdout)[0]["classes"][0]["label"] == "grainy"

        # Nothing that the image leaves out is needed by a module that this round did not load.
        site.execute("python", "-c", IMPORT_ALL)


IMPORT_ALL = """
import importlib, pkgutil
for package in "wardround", "wardround_client", "wardround_server", "wardround_cli":
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
"""
