"""Stands in for a container engine: a service's command, health check and environment as plain processes.

Each service has a network namespace of its own, and reaches the others by name. Volumes become folders. Users,
read-only mounts and published ports are not enforced.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.deploy.namespaces import Network

REPOSITORY = Path(__file__).parents[2]
PATIENCE_S = 120


def program(name):
    found = shutil.which(name)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on the PATH")
    return found


def compose_config(*files, **variables):
    options = [f"--file={file}" for file in files]
    command = [program("docker-compose"), "--env-file", os.devnull, *options, "config", "--format", "json"]
    done = subprocess.run(command, cwd=REPOSITORY, env=variables, capture_output=True, text=True)
    if done.returncode or done.stderr:
        raise ValueError(done.stderr)
    return json.loads(done.stdout)["services"]


@dataclass
class Image:
    environment: dict = field(default_factory=dict)
    copied: dict = field(default_factory=dict)
    user: str = "root"
    command: list | None = None
    health_check: list | None = None


def read_images():
    """What each stage of the Dockerfile declares, with what it inherits."""
    images = {}
    for line in (REPOSITORY / "deploy" / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        match line.split():
            case ["FROM", base, "AS", name]:
                inherited = images.get(base, Image())
                image = images[name] = Image(dict(inherited.environment), dict(inherited.copied), inherited.user)
            case ["ENV", *pairs]:
                image.environment |= dict(pair.split("=", 1) for pair in pairs)
            case ["COPY", *sources, target] if not sources[0].startswith("--from"):
                image.copied |= dict.fromkeys(sources, target)
            case ["USER", user]:
                image.user = user
            case ["CMD", *_]:
                image.command = json.loads(line.removeprefix("CMD"))
            case ["HEALTHCHECK", *_]:
                image.health_check = json.loads(line.partition(" CMD ")[2])
    return images


class Container:
    def __init__(self, name, service, host):
        image = read_images()[service["build"]["target"]]
        self.log, self._host, self._health_check = host.root / f"{name}.log", host, image.health_check
        self._namespace = host.network.member(name)
        if "WARDROUND_BACKBONE" not in image.environment:
            # A study names the folder that the coordinator has, which another container would not find.
            self._namespace.run("mount", "--types", "tmpfs", "nothing", host.backbone)
        self._paths = {target: REPOSITORY / source for source, target in image.copied.items()}
        self._paths |= {"/opt/backbone": host.backbone, "/opt/venv/bin": Path(sys.executable).parent}
        self._paths |= {mount["target"]: host.volume(mount["source"]) for mount in service["volumes"]}
        declared = image.environment | service.get("environment", {})
        self._environment = {name: self._translate(value) for name, value in declared.items()}
        self._environment["PATH"] = self._environment["PATH"].replace("$PATH", os.defpath)
        self._environment |= {"HOME": str(host.volume(f"{name}-tmp")), "OMP_NUM_THREADS": "1"}
        with self.log.open("ab") as log:
            self.process = self._start(service.get("command") or image.command, log)

    def execute(self, *command):
        process = self._start(command, subprocess.PIPE)
        output, _ = process.communicate(timeout=PATIENCE_S)
        return process.returncode, output.decode()

    def is_healthy(self):
        return self.execute(*self._health_check)[0] == 0

    def wait_until(self, condition):
        """`condition` is one of those that `depends_on` takes."""
        deadline, checked = time.monotonic() + 2 * PATIENCE_S, None
        while self.process.poll() is None and time.monotonic() < deadline:
            # A check costs a process, so it runs when the log has news, and every 10 s.
            news = self.log.stat().st_size, time.monotonic() // 10
            if condition == "service_healthy" and news != checked and self.is_healthy():
                return
            checked = news
            time.sleep(1)
        if (condition, self.process.poll()) != ("service_completed_successfully", 0):
            logs = (f"{log.name}:\n{log.read_text()}" for log in self._host.root.glob("*.log"))
            pytest.fail("\n".join([f"{self.log.stem} never reached {condition}.", *logs]))

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE_S)

    def _start(self, command, output):
        words = self._namespace.inside(map(self._translate, command), self._environment["HOME"])
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        return subprocess.Popen(words, env=self._environment, **streams)

    def _translate(self, text):
        return re.sub(f"^({'|'.join(self._paths)})(?=/|:|$)", lambda found: str(self._paths[found[0]]), text)


class Host:
    def __init__(self, root, backbone):
        self.root, self.backbone = root, backbone
        self.network = Network(root / "hosts")
        self.containers = {}

    def volume(self, source):
        """A bind mount's source is an absolute path already."""
        path = self.root / "volumes" / source
        if not path.exists():
            path.mkdir(parents=True)
        return path

    def up(self, services, name):
        """Starts `name`, after all that it depends on."""
        if name not in self.containers:
            needed = services[name].get("depends_on", {})
            for other, container in [(other, self.up(services, other)) for other in needed]:
                container.wait_until(needed[other]["condition"])
            self.containers[name] = Container(name, services[name], self)
        return self.containers[name]

    def down(self):
        statuses = {name: container.stop() for name, container in reversed(self.containers.items())}
        self.network.close()
        return statuses
