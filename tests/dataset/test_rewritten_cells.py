"""Ids and labels that a spreadsheet, R or pandas has rewritten, and sheets that name subjects in place of files."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.dataset.folders import HEADER, NAMES, STUDY, as_csv, kinds, refusal, write_image
from tests.dataset.test_layouts import VOLUMES, write_nifti
from tests.dataset.test_sheets_to_predict import found
from tests.imaging.writers import VOLUMES as SCANS
from tests.imaging.writers import changed, pixels
from wardround.cases.search import cases_from_sheet
from wardround.protocol.labels import Label
from wardround_client.dataset.domain import label_names


def with_column(site, column, cells):
    for row, cell in zip(site.rows, cells, strict=False):
        row[HEADER.index(column)] = cell
    return site.save()


@pytest.mark.parametrize("form", ["1.2345{}E+15", "1,2345{}E+15", "1.2345{}e+11", "1.2{}E+08"])
def test_ids_in_scientific_notation_stop_the_round(site, form):
    kind, cause = refusal(with_column(site, "patient", [form.format(n // 4) for n in range(24)]).check())
    assert kind == "too_many_bad_cases" and "scientific notation" in cause and "lost digits" in cause


def test_whole_ids_in_scientific_notation_are_ids(site):
    assert with_column(site, "patient", ["1e+05", "2e+05", "1.234567890123E+12"]).check()["problems"] == []


@pytest.mark.parametrize("ids", [["7", "1.0"], ["77.0"], ["0020"], [f"12345678901234{n}000" for n in range(3)]])
def test_ids_that_went_through_numbers_are_pointed_out(site, ids):
    assert kinds(with_column(site, "patient", ids).check()) == [("rewritten_ids", None)]


@pytest.mark.parametrize("missing", ["NA", "nan", "<NA>", "NULL", "n/a", "None", "."])
def test_rows_with_no_patient_are_not_one_patient(site, missing):
    report = with_column(site, "patient", [missing] * 8).check()
    assert (report["patients"], kinds(report)) == (24, [("no_patient", None)])
    assert report["digest"] == with_column(site, "patient", [""] * 8).check()["digest"]


def test_a_label_is_one_class_as_1_and_as_1_0(site):
    clean = with_column(site, "label", ["0", "1"] * 12).check()
    assert with_column(site, "label", ["0.0", "1.0", "0,0", "1"] * 6).check()["classes"] == {"0.0": 12, "1": 12}
    assert site.open(["0", "1"]).digest == clean["digest"]
    assert label_names(site.folder, STUDY, [Label(id=0, name="0")]) == ["0", "1"]
    assert site.write("domain.toml", 'labels = { 0 = "a", 1 = "b" }').check()["classes"] == {"a": 12, "b": 12}


def test_na_is_no_label_unless_the_study_says_so_and_no_split(site):
    report = with_column(with_column(site, "label", ["NA"] * 2), "split", ["train", "train", "NA"]).check()
    assert (kinds(report), list(report["classes"])) == ([("no_label", 2), ("no_label", 3)], sorted(NAMES))
    assert sum(case.label == 2 for case in site.open([*NAMES, "NA"], patients_per_class=1).cases) == 2
    assert kinds(site.write("domain.toml", 'ignore = [""]').check()) == [("ignored", 2), ("ignored", 3)]


def test_a_number_finds_its_file_unless_another_has_that_very_name(empty_site):
    for name in "007.png", "12.png", "03.png", "images/3.png", "4.webp", "images/4.png":
        write_image(empty_site.folder / name, 0)
    empty_site.write("cases.csv", "image\n7\n12.0\n3\n4\n")
    assert found(empty_site, "cases.csv") == ["007.png", "12.png", "images/3.png", "images/4.png"]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_accents_reach_an_output_that_takes_only_ascii(site, options):
    command = [sys.executable, "-m", "wardround_cli", "site", "check", site.folder, "--state", site.state, *options]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert b"e4vus" in subprocess.run(command, env=ascii_only, capture_output=True, check=True).stdout


@pytest.mark.parametrize("pattern", ["im{Nr.}.png", "images\\IM{nr.}", "**/*m{Nr.}*", "*{Nr.}*.png"])
def test_a_pattern_finds_each_subjects_file(site, pattern):
    clean = site.open().digest
    with_column(site, "path", map(str, range(24))).save(["Nr.", *HEADER[1:]])
    report = site.write("domain.toml", f"paths.path = '{pattern}'").check()
    assert (report["digest"], report["problems"]) == (clean, [])
    assert found(site.write("new.csv", "NR\n1\n"), "new.csv") == ["images/im1.png"]
    (site.folder / "images/im1.png").unlink()
    assert kinds(site.check()) == [("missing", 3)]


def test_a_pattern_must_fit_one_file_inside_the_folder(site):
    site.save(["note", *HEADER[1:]])
    for pattern, cause in {"*/*": "needs a column", "{id}.png": 'no column "id"', "../{patient}": "inside"}.items():
        assert cause in refusal(site.write("domain.toml", f"paths.path = '{pattern}'").check())[1]


def test_a_bids_folder_needs_only_its_label_column(empty_site):
    empty_site.study_file.write_text(VOLUMES)
    random, rows = np.random.default_rng(0), [["participant_id", "age", "group"]]
    for n in range(1, 13):
        subject = f"sub-{n}"
        anat = empty_site.folder / subject / ("ses-1/anat" if n % 2 else "anat")
        for suffix in "T1w", "T2w":
            write_nifti(anat / f"{subject}_{suffix}.nii.gz", random.random((8, 8, 8)))
        (anat / f"{subject}_T1w.json").write_text("{}")
        mask = empty_site.folder / "derivatives/lesions" / subject / f"anat/{subject}_desc-a_mask.nii.gz"
        write_nifti(mask, np.pad(np.ones((4, 4, 4)), 2))
        rows.append([subject, "n/a", "patient"])
    empty_site.write("participants.tsv", as_csv(rows, delimiter="\t")).write("samples.tsv", "")
    assert 'no column "label"' in refusal(empty_site.check())[1]
    report = empty_site.write("domain.toml", 'columns.label = "group"').check()
    assert (report["usable"], report["patients"]) == (12, 12)
    assert all("T1w" not in problem["path"] for problem in report["problems"] if problem["path"])
    assert found(empty_site, "participants.tsv")[1] == "sub-2/anat/sub-2_T1w.nii.gz"
    empty_site.study_file.write_text(VOLUMES + 'inputs = ["t1", "t2"]\nmask = true\n')
    report = empty_site.check()
    assert report["usable"] == 12 and "unlisted" not in dict(kinds(report))


def test_a_column_may_give_each_patients_own_phase(empty_site):
    study = changed(SCANS, inputs=("diastole", "systole"))
    cine = np.random.default_rng(0).random((8, 8, 8, 5))
    write_nifti(empty_site.folder / "p1_4d.nii", cine)
    rules = 'series = { diastole.phase = 1, systole.phase = "{ES}" }\ncolumns = { diastole = "file", systole = "file" }'
    rows = [["file", "label", "split", "ES"], *(["p1_4d", "a", "train", phase] for phase in ("3.0", 5))]
    domain = (
        empty_site.write("domain.toml", rules).write("labels.csv", as_csv(rows)).open("a", study, patients_per_class=0)
    )
    listed = cases_from_sheet(study, empty_site.folder / "labels.csv").cases
    for index, case in enumerate(domain.cases):
        write_nifti(empty_site.state / "alone.nii", cine[..., {2: 2, 3: 4}[case.row]])
        assert np.array_equal(domain.pixels([index])[0, 1], pixels(SCANS, empty_site.state / "alone.nii")[0])
    assert [case.rules["systole"].phase for case in listed] == [3, 5] and len(domain.cases) == 2
    assert listed[0].name != listed[1].name
