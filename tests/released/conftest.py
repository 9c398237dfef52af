"""`0.1.0/` holds what that release stored, as `record.py` describes. Every later release must open it."""

import json
import shutil
from pathlib import Path

import pytest

RELEASED = Path(__file__).parent / "0.1.0"
BACKBONE = Path(__file__).parents[1] / "rounds" / "format-1" / "backbone"
PREDICTIONS = json.loads((RELEASED / "predictions.json").read_text())


def assert_same_answer(now, then):
    """Warnings and notes may be reworded. The tolerance is for another processor's rounding."""
    for field in ("label", "unfamiliar", "label_set", "study", "model_version"):
        assert now[field] == then[field], field
    for score, expected in zip(now["classes"], then["classes"], strict=True):
        assert {field: score[field] for field in expected} == pytest.approx(expected, abs=1e-3)


def stored_model(name, folder):
    """A copy, so that no test can change what is stored."""
    return shutil.copytree(RELEASED / "models" / name, folder / name)


@pytest.fixture(autouse=True)
def its_backbone(monkeypatch):
    monkeypatch.setenv("WARDROUND_BACKBONE", str(BACKBONE))
