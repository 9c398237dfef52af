"""What `site check` adds to a round's own survey."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.dataset.folders import NAMES, kinds, refusal, write_image
from wardround.protocol.labels import Label
from wardround_client.dataset.domain import label_refusal


def test_unlisted_files_and_likely_typing_errors(site):
    write_image(site.folder / "images/forgotten.png", 99)
    for label in ["basal cel carcinoma", "grade 1", "grade 2"]:
        site.add(label, label, "test")
    problems = {problem["kind"]: problem for problem in site.write("notes.md", "x").save().check()["problems"]}
    assert problems.keys() == {"class_too_small", "similar_labels", "unlisted"}
    assert problems["unlisted"]["path"] == "images/forgotten.png"
    assert problems["similar_labels"]["cause"].startswith('"basal cel carcinoma" (1) and "basal cell')


def test_a_study_with_labels_knows_aliases_and_refuses_others(site):
    labels = f'labels = [{{ name = "nevus", aliases = ["Nävus"] }}, "{NAMES[1]}"]'
    site.study_file.write_text(site.study_file.read_text() + labels, encoding="utf-8")
    assert site.check()["classes"] == {"nevus": 12, NAMES[1]: 12}
    report = site.add("nevsu", "900", "train").save().check()
    assert kinds(report)[0] == ("unknown_label", 26)
    assert 'nearest known one is "nevus"' in refusal(report)[1]


def test_the_contact_sheet_shows_the_prepared_pixels(site, tmp_path):
    path = tmp_path / "sheet.png"
    assert str(path) in site.run("--contact-sheet", str(path)).stdout
    domain = site.open(sorted(NAMES))
    first = domain.pixels([[case.label for case in domain.cases].index(0)])[0, 0, 0]
    expected = Image.fromarray(first.transpose(1, 2, 0)).resize((112, 112))
    assert np.array_equal(Image.open(path).crop((6, 18, 118, 130)), expected)


def test_a_sheets_text_stays_text_in_the_terminal(site):
    site.rows[0][0] = "[bold]\x1b[2J.png"
    output = site.add("[/red]", "900", "test").save().run().stdout
    assert "\x1b" not in output and "[bold]" in output and "[/red]" in output


def test_the_command_guesses_the_kind_and_loads_no_torch(site):
    site.study_file.unlink()
    command = [sys.executable, "-X", "importtime", "-m", "wardround_cli", "site", "check", "--json"]
    options = {"env": os.environ | {"WARDROUND_SITE_STATE": str(site.state)}, "capture_output": True}
    result = subprocess.run([*command, site.folder], text=True, check=True, **options)
    assert json.loads(result.stdout)["usable"] == 24
    assert "one image per case" in result.stderr and "torch" not in result.stderr
    assert (site.state / "cache").is_dir()
    assert subprocess.run([*command, site.folder / "absent"], check=False, **options).returncode == 2


@pytest.mark.parametrize(
    ("typed", "known", "is_near"),
    [
        ("elderly", "middle", False),
        ("grade 3", "grade 2", False),
        ("stage IIIb", "stage IIIa", False),
        ("HER2-", "HER2+", False),
        ("atypical nevus", "typical nevus", False),
        ("non-small cell carcinoma", "small cell carcinoma", False),
        ("hyperintense", "hypointense", False),
        ("right lower lobe nodule", "left lower lobe nodule", False),
        ("melanom", "melanoma", True),
        ("basal-cell carcinoma", "basal cell carcinoma", True),
        ("seborrhoeic keratosis", "seborrheic keratosis", True),
    ],
)
def test_only_a_near_spelling_is_suggested(typed, known, is_near):
    advice = str(label_refusal({typed: 1}, [Label(id=0, name=known)])).replace(f'"{typed}"', "")
    assert (known in advice) == is_near
