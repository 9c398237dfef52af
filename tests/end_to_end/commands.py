"""Runs `wardround` as users do: in processes of its own."""

import os
import signal
import subprocess
import sys

import psutil

from tests.flower.fleet import PATIENCE_S, eventually, is_gone

COMMAND = [sys.executable, "-m", "wardround_cli"]


def environment(more=None):
    # One thread everywhere, so that sums are taken in one order and results can be compared exactly.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARDROUND_")}
    return inherited | {"OMP_NUM_THREADS": "1"} | (more or {})


def wardround(*arguments, status=0, env=None):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, env=environment(env), timeout=5 * PATIENCE_S
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


class Background:
    def __init__(self, log, *arguments, env=None):
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*COMMAND, *map(str, arguments)],
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment(env),
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, text):
        eventually(lambda: text in self.output or self.process.poll() is not None, 5 * PATIENCE_S)
        assert text in self.output, self.output

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def end(self, number=signal.SIGTERM):
        """Signals the whole group, as a terminal does. Returns the descendants that outlived the process."""
        if self.process.poll() is not None:
            return []
        family = self.family()
        os.killpg(self.process.pid, number)
        self.process.wait(PATIENCE_S)
        return [process for process in family if not is_gone(process)]
