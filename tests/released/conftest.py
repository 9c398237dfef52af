"""Each numbered folder holds what that release stored, as `record.py` describes. Every later one must open it."""

import json
import shutil
from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).parent.glob("*.*.*/"))
BACKBONE = Path(__file__).parents[1] / "rounds" / "format-1" / "backbone"


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def assert_same_answer(now, then):
    """Warnings and notes may be reworded. The tolerance is for another processor's rounding."""
    for field in ("label", "unfamiliar", "label_set", "study", "model_version"):
        assert now[field] == then[field], field
    for score, expected in zip(now["classes"], then["classes"], strict=True):
        assert {field: score[field] for field in expected} == pytest.approx(expected, abs=1e-3)


def stored_model(release, name, folder):
    """A copy, so that no test can change what is stored."""
    return shutil.copytree(release / "models" / name, folder / name)


@pytest.fixture(autouse=True)
def its_backbone(monkeypatch):
    monkeypatch.setenv("WARDROUND_BACKBONE", str(BACKBONE))
