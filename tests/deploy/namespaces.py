"""Network namespaces of the tests' own. They have no name and no route out, and end with the tests' process."""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

_CLONE_NEWNET = 0x40000000


def require_namespaces():
    if sys.platform != "linux" or os.geteuid() != 0:
        reason = "network namespaces need root on Linux"
    elif not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        reason = "network namespaces need Debian's packages iproute2 and util-linux"
    elif subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        reason = "this machine does not let root make a network namespace"
    else:
        return
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Namespace:
    """A loopback and mounts of its own. A `cat` holds it for as long as its input is open."""

    def __init__(self):
        require_namespaces()
        command = ["unshare", "--net", "--mount", "sh", "-c", "ip link set lo up && echo up && exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = self._holder.pid

    def inside(self, command, folder="/"):
        """`command`, to be run in the namespace. It keeps the process's id, and so gets its signals."""
        return [shutil.which("nsenter"), f"--target={self.pid}", "--net", "--mount", f"--wd={folder}", *command]

    def run(self, *command):
        subprocess.run(self.inside(map(str, command)), check=True)

    def move_this_thread_in(self):
        with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns")

    def close(self):
        self._holder.communicate()


class Network:
    """Namespaces on one bridge that know each other by name, as compose's services do."""

    def __init__(self, hosts_file):
        self._hosts_file = hosts_file
        self._hosts_file.write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
        self._members = {}
        self._switch = Namespace()
        self._switch.run("ip", "link", "add", "switch", "type", "bridge")
        self._switch.run("ip", "link", "set", "switch", "up")

    def member(self, name):
        if name not in self._members:
            self._members[name] = self._join(name, number=len(self._members) + 1)
        return self._members[name]

    def close(self):
        for namespace in (*self._members.values(), self._switch):
            namespace.close()

    def _join(self, name, number):
        namespace, port, address = Namespace(), f"port{number}", f"10.0.0.{number}"
        self._switch.run("ip", "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", namespace.pid)
        self._switch.run("ip", "link", "set", port, "master", "switch")
        self._switch.run("ip", "link", "set", port, "up")
        namespace.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
        namespace.run("ip", "link", "set", "eth0", "up")
        namespace.run("mount", "--bind", self._hosts_file, "/etc/hosts")
        with self._hosts_file.open("a") as hosts:
            hosts.write(f"{address} {name}\n")
        return namespace
