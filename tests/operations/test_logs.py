import json
import os
import pty
import subprocess
import sys

SCRIPT = r"""
import logging, warnings
from wardround_server.logs import start_logging
start_logging()
import nibabel, pydicom
for name in "pydicom", "pydicom.pixels", "nibabel.global", "python_multipart.multipart":
    logging.getLogger(name).error("Jane Roe")
warnings.warn("Jane Roe")
try:
    raise KeyError("why")
except KeyError:
    logging.getLogger("wardround_server.x").exception("a\x1b[2J\nforged", extra={"site": "north"})
"""


def test_a_file_gets_one_json_object_for_each_entry_and_no_word_of_an_upload():
    logged = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stderr
    [entry] = map(json.loads, logged.splitlines())
    assert (entry["level"], entry["message"], entry["site"]) == ("error", "a\x1b[2J\nforged", "north")
    assert "KeyError" in entry["traceback"] and entry["time"].endswith("+00:00")


def test_a_terminal_gets_sentences_that_cannot_steer_it():
    screen, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", SCRIPT], stderr=terminal, check=True)
    first, second, *_ = os.read(screen, 4096).decode().splitlines()
    os.close(screen), os.close(terminal)
    assert first.endswith(r" ERROR a\x1b[2J") and second == "    forged"
