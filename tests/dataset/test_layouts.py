"""Class folders, raw DICOM exports, data folders, and the real data sets."""

import os
import sys

import nibabel
import numpy as np
import pytest

from tests.dataset.folders import NAMES, as_csv, kinds, refusal, write_image, write_series
from wardround.errors import InputError
from wardround_cli.simulation.data_folder import read_data_folder

VOLUMES = 'name = "heads"\nkind = "volume"\nsize_px = 16\nslices_per_plane = 1\n'


def write_nifti(path, voxels):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels.astype(np.float32), np.eye(4)).to_filename(path)


def test_class_folders_under_split_folders(empty_site):
    for index in range(16):
        split = "Training" if index < 12 else "val" if index < 14 else "test"
        write_image(empty_site.folder / split / NAMES[index % 2] / f"{'more/' * (index % 3)}{index}.png", index)
    for clutter in ["Thumbs.db", "._0.png", "notes.txt"]:
        empty_site.write(f"Training/nävus/{clutter}", "x")
    write_image(empty_site.folder / "Training/stray.png", 99)
    report = empty_site.write("test/nävus/empty.jpg", "").check()
    assert report["classes"] == dict.fromkeys(NAMES, 8)
    assert report["splits"] == {"train": 12, "val": 2, "test": 2}
    assert [(problem["kind"], problem["path"]) for problem in report["problems"]] == [
        ("unreadable", "test/nävus/empty.jpg"),
        ("no_patient", None),
        ("unlisted", "Training/stray.png"),
    ]


def test_a_forgotten_sheet_does_not_make_a_class_called_images(site):
    (site.folder / "labels.csv").unlink()
    assert refusal(site.check())[0] == "sheet_missing"


def test_class_folders_of_series_take_patients_from_dicom(empty_site):
    empty_site.study_file.write_text(VOLUMES)
    for index in range(12):
        folder = empty_site.folder / ("train" if index < 10 else "test") / "tumour" / f"case{index}" / "DICOM"
        write_series(folder, index, slices=6, PatientID=f"P{index % 11}")
    report = empty_site.check()
    assert (report["usable"], report["patients"], kinds(report)) == (11, 11, [("split_leak", None)])


def test_class_folders_with_two_inputs_and_a_mask(empty_site):
    empty_site.study_file.write_text(VOLUMES + 'inputs = ["t1", "t2"]\nmask = true\n')
    random = np.random.default_rng(0)
    for index in range(11):
        case = empty_site.folder / "train/tumour" / f"case{index}"
        for name in ["T1.nii.gz", f"case{index}_t2.nii"]:
            write_nifti(case / name, random.random((8, 8, 8)))
        if index:
            write_nifti(case / "mask.nii.gz", np.pad(np.ones((4, 4, 4)), 2))
    report = empty_site.check()
    assert (report["usable"], report["left_out"]) == (10, 1)
    assert report["problems"][0]["path"] == "train/tumour/case0"


@pytest.mark.parametrize("column", ["Accession Number", "StudyInstanceUID"])
def test_a_raw_export_with_series_rules(empty_site, column):
    empty_site.study_file.write_text(VOLUMES)
    rows = [[column, "label", "split"]]
    for index in range(11):
        header = {
            "PatientID": f"P{index}",
            "AccessionNumber": f"00{index}",
            "StudyInstanceUID": f"1.2.{index}",
        }
        write_series(empty_site.folder / "DICOM", index, 6, SeriesDescription="ax T2 tse", **header)
        write_series(empty_site.folder / "DICOM/more", 50 + index, 6, SeriesDescription="ax T1", **header)
        rows.append([header[column.replace(" ", "")], "tumour", "train" if index > 1 else "test"])
    rows[-1][0] = "404"
    empty_site.write("labels.csv", as_csv(rows)).write("DICOM/README.TXT", "Viewer")
    assert "ax T2 tse" in refusal(empty_site.check())[1]
    t2 = empty_site.write("domain.toml", 'series.path.description = "t2"').check()
    assert (t2["ok"], t2["usable"], t2["patients"]) == (True, 10, 10)
    assert {kind for kind, _ in kinds(t2)} - {"image_note"} == {"missing", "unlisted"}
    assert empty_site.check() == t2
    assert empty_site.write("domain.toml", 'series.path.description = "t1"').check()["digest"] != t2["digest"]
    (empty_site.folder / "DICOM/more/IM53_2").unlink()
    assert ("unreadable", 5) in kinds(empty_site.check())


def test_an_accession_number_of_two_patients_is_refused(empty_site):
    for seed in range(2):
        write_series(empty_site.folder / "DICOM", seed, PatientID=f"P{seed}", AccessionNumber="1")
    assert ("ambiguous_path", 2) in kinds(empty_site.write("labels.csv", "accession,label\n1,a").check())


def test_a_data_folder_without_a_study_file(tmp_path):
    for name in ["site 10", "Site 2", "Zürich", "Zurich", ".git"]:
        write_series(tmp_path / name / "tumour/case", 0, slices=6)
    data = read_data_folder(tmp_path, None)
    assert list(data.sites) == ["Site-2", "site-10", "Zurich", "Zurich-2"]
    assert (data.study.kind, data.labels_grow) == ("volume", True)
    assert "112 px" in data.defaults_note


def test_a_data_folder_with_a_study_file(site, tmp_path):
    site.study_file.write_text('name = "spots"\nkind = "image"\nlabels = ["a"]')
    data = read_data_folder(tmp_path, None)
    assert (data.sites, data.labels_grow, data.defaults_note) == ({"site": site.folder}, False, None)
    assert read_data_folder(site.folder, site.study_file).sites == data.sites
    with pytest.raises(InputError, match="Cannot open the folder"):
        read_data_folder(tmp_path / "absent", None)


@pytest.mark.realdata
@pytest.mark.parametrize(("path", "rows"), [("skin/2-vienna-slides", 220), ("lung-nodules/3-philips", 112)])
def test_real_sites_are_usable(empty_site, real_data, path, rows):
    empty_site.folder = real_data / path
    report = empty_site.check()
    assert report["ok"] and report["usable"] + report["left_out"] == rows
    assert {kind for kind, _ in kinds(report)} <= {"class_too_small"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_from_an_old_windows_zip(empty_site):
    for index in range(6):
        write_image(empty_site.folder / "train/a" / os.fsdecode(b"l\xe4sion %d.png" % index), index)
    assert empty_site.check()["usable"] == 6
    assert "Usable: 6 cases" in empty_site.run().stdout
