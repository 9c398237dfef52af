"""One volume out of a 4D series. Volume n of each is the phantom with the seed n."""

import json
import random

import numpy as np
import pytest
import typer
from pydicom import uid
from typer.testing import CliRunner

from tests.imaging import writers
from tests.imaging.writers import VOLUMES, classic_series, item, phantom, write_dicom, write_nifti, write_series
from wardround.cases.search import cases_in_folder
from wardround.errors import ImageError, InputError
from wardround.imaging.prepare import prepare_case
from wardround.imaging.reader import read_volume
from wardround.imaging.series_rules import SeriesRule, with_picks
from wardround_cli.inspect import inspect


def write_4d(folder, *volumes, change=lambda image, seed, k: None):
    """A volume for each set of attributes, with the files in no order."""
    images = []
    for seed, attributes in enumerate(volumes):
        for k, image in enumerate(classic_series(*phantom(seed=seed), **attributes)):
            change(image, seed, k)
            images.append(image)
    random.Random(0).shuffle(images)
    return write_series(folder, images)


def seed_of(path, **rule):
    volume = read_volume(path, SeriesRule(**rule))
    assert np.allclose(volume.affine, phantom()[1], atol=1e-4)
    return next(seed for seed in range(6) if np.array_equal(volume.voxels, phantom(seed=seed)[0]))


def refused(path, **rule):
    with pytest.raises(ImageError) as raised:
        read_volume(path, SeriesRule(**rule) if rule else None)
    return raised.value


@pytest.mark.parametrize(
    ("keyword", "values", "rule"),
    [
        ("EchoTime", [30, 9.5, 60], {"echo": 1}),
        ("DiffusionBValue", [0, 995, 1400], {"b_value": 1000}),
        ("DiffusionBValue", [0, 5, 10], {"b_value": 5}),
        ("SequenceName", ["*ep_b0", "*ep_b800t", "*ep_b80t"], {"b_value": 800}),
        ("ImageType", [["ORIGINAL", "", kind] for kind in ("FAT", "WATER", "IN_PHASE")], {"image_type": "water"}),
        ("TemporalPositionIdentifier", [1, 10, 2], {"phase": 3}),
        ("AcquisitionTime", ["095959.5", "100000", "100130"], {"phase": 2}),
        ("AcquisitionNumber", [3, 2, 1], {"phase": 2}),
    ],
)
def test_a_rule_picks_one_volume_whether_or_not_each_has_its_own_series(tmp_path, keyword, values, rule):
    together = write_4d(tmp_path / "one", *({keyword: value} for value in values))
    apart = write_4d(tmp_path / "each", *({keyword: v, "SeriesInstanceUID": f"1.{n}"} for n, v in enumerate(values)))
    assert seed_of(together, **rule) == seed_of(apart, **rule) == 1
    assert (refused(together).code, list(refused(together).choices)) == ("four_dimensions", list(rule))


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("group", "creator", "element", "vr", "write"),
    [
        (0x0019, "SIEMENS MR HEADER", 0x0C, "IS", int),
        (0x0043, "GEMS_PARM_01", 0x39, "IS", lambda b: [b and 1_000_000_000 + b, 8, 0, 0]),
        (0x2001, "Philips Imaging DD 001", 0x03, "FL", float),
    ],
)
def test_each_vendors_own_b_value_is_found(tmp_path, syntax, group, creator, element, vr, write):
    def change(image, seed, _):
        image.private_block(group, creator, create=True).add_new(element, vr, write(800 * seed))

    assert seed_of(write_4d(tmp_path, *[{"syntax": syntax}] * 3, change=change), b_value=800) == 1


@pytest.mark.parametrize("is_by_slice", [False, True])
def test_a_cardiac_phase_goes_by_each_slices_own_trigger_times(tmp_path, is_by_slice):
    def change(image, seed, k):
        image.TriggerTime = seed * (30 + 5 * k)
        if is_by_slice:
            image.SeriesInstanceUID, image.SeriesDescription = f"1.2.{k}", f"sax b{k}"

    folder = write_4d(tmp_path, *[{}] * 4, change=change)
    assert seed_of(folder, phase=3) == 2
    (case,) = cases_in_folder(VOLUMES, folder, {"phase": "3"}).cases
    assert "phase 3" in str(prepare_case(VOLUMES, case.sources, series=case.rules).notes)
    assert "phase = 1 to 4" in refused(folder, phase=5).cause
    (folder / "IM0007").unlink()
    assert refused(folder, phase=3).code == "slices_missing"


def test_echoes_never_pass_for_phases(tmp_path):
    volumes = ({"EchoTime": ms, "AcquisitionNumber": number} for number in (1, 2, 3) for ms in (5, 20))
    folder = write_4d(tmp_path, *volumes)
    assert seed_of(folder, echo=2, phase=2) == 3
    assert refused(folder, phase=2).choices == {"echo": ["1 (5 ms)", "2 (20 ms)"], "phase": ["1", "2", "3"]}
    assert refused(folder, echo=1).code == "four_dimensions"


def test_a_rule_is_not_waived_for_a_3d_scan(tmp_path):
    for path in write_4d(tmp_path / "a", {}), write_nifti(tmp_path / "a.nii", *phantom()):
        assert seed_of(path, phase=1) == 0
        assert {refused(path, **rule).code for rule in ({"phase": 2}, {"echo": 2}, {"b_value": 0})} == {
            "series_missing"
        }


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless])
def test_an_enhanced_file_gives_one_of_its_volumes(tmp_path, syntax):
    parts = [writers.enhanced_image(*phantom(seed=seed), uid.ExplicitVRLittleEndian, range(9)) for seed in range(4)]
    order = [(seed, k) for k in range(9) for seed in range(4)]
    own = [parts[seed].PerFrameFunctionalGroupsSequence[k] for seed, k in order]
    for groups, (seed, _) in zip(own, order, strict=True):
        groups.MRDiffusionSequence = [item(DiffusionBValue=500.0 * (seed // 2))]
        groups.FrameContentSequence = [item(TemporalPositionIndex=1 + seed % 2)]
    shared = parts[0].SharedFunctionalGroupsSequence
    frames = np.stack([parts[seed].pixel_array[k] for seed, k in order])
    image = writers.dicom_image(
        frames, syntax, SharedFunctionalGroupsSequence=shared, PerFrameFunctionalGroupsSequence=own
    )
    assert seed_of(write_dicom(tmp_path / "a", image), b_value=500, phase=1) == 2


def test_a_nifti_volume_goes_by_its_number_or_its_b_value(tmp_path):
    voxels = np.stack([phantom(seed=seed)[0] for seed in range(4)], axis=-1)
    (tmp_path / "case").mkdir()
    path = write_nifti(tmp_path / "case/dwi.nii.gz", voxels, phantom()[1])
    assert (seed_of(path, phase=2), seed_of(path, echo=4)) == (1, 3)
    assert refused(path, b_value=800).code == refused(path, phase=5).code == "series_missing"
    (tmp_path / "case/dwi.bval").write_text("0 800 1500 1500\n")
    for source in path, path.parent, writers.write_zip(tmp_path / "case.zip", path.parent):
        assert (seed_of(source, b_value=800), seed_of(source, b_value=1500, phase=2)) == (1, 3)
    assert refused(path, b_value=1500).code == "four_dimensions"


def test_inspect_lists_what_there_is_to_pick(tmp_path):
    folder = str(write_4d(tmp_path, *({"DiffusionBValue": b} for b in (0, 800))))
    app = typer.Typer()
    app.command()(inspect)
    listed = CliRunner().invoke(app, [folder, "--json"])
    assert json.loads(listed.stdout) == {"choices": {"b_value": ["0", "800"]}}
    assert "b_value = 0, 800. Pick one with --pick b_value=" in str(listed.exception)
    assert "22 x 17 x 9" in CliRunner().invoke(app, [folder, "--pick", "b_value=800"]).stdout


def test_picks_change_the_rules_of_one_input_or_of_all():
    rules = with_picks({"t1": SeriesRule(number=3)}, ["t1", "t2"], {"T2.echo": "2", "echo": 1, "segment": "GTV"})
    assert rules == {"t1": SeriesRule(number=3, echo=1), "t2": SeriesRule(echo=2), "mask": SeriesRule(segment="GTV")}
    for picks in {"t3.echo": 1}, {"eco": 1}, {"phase": "0"}:
        with pytest.raises(InputError, match="The names are"):
            with_picks({}, ["t1"], picks)
