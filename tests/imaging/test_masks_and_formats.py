"""The same phantom and mask through each format, written by highdicom, ITK and pynrrd, and masks that are none."""

import highdicom
import nrrd
import numpy as np
import pytest
import SimpleITK
from pydicom import dcmread, uid
from pydicom.sr.codedict import codes

from tests.imaging import writers
from tests.imaging.writers import VOLUMES, changed, difference, item, phantom, pixels, refusal, write_dicom, write_nifti
from wardround.errors import ImageError
from wardround.imaging.masks import list_segments, read_mask
from wardround.imaging.prepare import prepare_case
from wardround.imaging.reader import read_volume
from wardround.imaging.series_rules import SeriesRule
from wardround.imaging.upload import for_upload

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:highdicom")

MASKED = changed(VOLUMES, mask=True)
VOXELS, AFFINE = phantom(20)
IN_LPS = np.diag([-1, -1, 1, 1]) @ AFFINE
NAMES = "Liver", "Tumour"
# Each is its first and last index along each axis. The tumour has a hole, and lies in two parts.
BOXES = {"Liver": [(2, 15, 1, 9, 0, 4)], "Tumour": [(10, 19, 4, 12, 2, 3), (12, 14, 6, 8, 2, 2), (5, 8, 5, 7, 6, 6)]}
FRAME = "1.2.826.0.1.3680043.8.498.77"


def marks(name):
    inside = np.zeros(VOXELS.shape, bool)
    for i, last_i, j, last_j, k, last_k in BOXES[name]:
        inside[i : last_i + 1, j : last_j + 1, k : last_k + 1] ^= True
    return inside


def slices():
    empty = [
        "PatientBirthDate",
        "PatientSex",
        "AccessionNumber",
        "StudyID",
        "StudyDate",
        "StudyTime",
        "ReferringPhysicianName",
    ]
    shared = {"FrameOfReferenceUID": FRAME, "StudyInstanceUID": "1.2.4", "SliceThickness": 2.9}
    return writers.classic_series(VOXELS, AFFINE, **shared, **dict.fromkeys(empty, ""))


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return writers.write_series(tmp_path_factory.mktemp("scan"), slices())


def write_seg(path, kind="BINARY", **changes):
    liver = marks("Liver") & ~marks("Tumour") if kind == "LABELMAP" else marks("Liver")
    frames = np.stack([liver.T, marks("Tumour").T], axis=-1)
    tissue = codes.SCT.Tissue
    described = [
        highdicom.seg.SegmentDescription(n + 1, name, tissue, tissue, "MANUAL") for n, name in enumerate(NAMES)
    ]
    frames = np.where(frames, 0.9, 0.1) if kind == "FRACTIONAL" else frames
    seg = highdicom.seg.Segmentation(slices(), frames, kind, described, "1.2.5", 5, "1.2.6", 1, "a", "b", "1", "1")
    seg.update(changes)
    return write_dicom(path, seg)


def write_rtstruct(path, shift=0.0, frame=FRAME):
    def contour(i, last_i, j, last_j, k):
        corners = [(i - 0.4, j - 0.4), (last_i + 0.4, j - 0.4), (last_i + 0.4, last_j + 0.4), (i - 0.4, last_j + 0.4)]
        points = [(IN_LPS @ (*corner, k + shift, 1))[:3].round(3) for corner in corners]
        return item(ContourGeometricType="CLOSED_PLANAR", ContourData=np.ravel(points).tolist())

    contours = [[contour(*box[:4], k) for box in BOXES[name] for k in range(box[4], box[5] + 1)] for name in NAMES]
    contours.append([item(ContourGeometricType="POINT", ContourData=[0, 0, 0])])
    names = enumerate([*NAMES, "Isocentre"], 1)
    structures = item(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID="1.2.7",
        Modality="RTSTRUCT",
        StructureSetROISequence=[
            item(ROINumber=n, ROIName=name, ReferencedFrameOfReferenceUID=frame) for n, name in names
        ],
        ROIContourSequence=[item(ReferencedROINumber=n, ContourSequence=each) for n, each in enumerate(contours, 1)],
    )
    structures.save_as(path, implicit_vr=True, enforce_file_format=True)
    return path


def write_slicer(path, is_layered=True):
    header = {"space": "left-posterior-superior", "space origin": IN_LPS[:3, 3], "space directions": IN_LPS[:3, :3].T}
    for n, name in enumerate(NAMES):
        header |= {f"Segment{n}_Name": name, f"Segment{n}_Layer": n * is_layered, f"Segment{n}_LabelValue": 7 + n}
    layers = np.stack([7 * marks("Liver"), 8 * marks("Tumour")]).astype(np.uint8)
    if is_layered:
        header["space directions"] = np.vstack([np.full(3, np.nan), header["space directions"]])
    nrrd.write(str(path), layers if is_layered else layers.max(axis=0), header)
    return path


def write_itk(path, voxels, is_packed=True):
    image = SimpleITK.GetImageFromArray(voxels.T)
    spacing = np.linalg.norm(IN_LPS[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((IN_LPS[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(IN_LPS[:3, 3].tolist())
    SimpleITK.WriteImage(image, path, is_packed)
    return path


DRAWINGS = {
    "binary.dcm": write_seg,
    "fractional.dcm": lambda path: write_seg(path, "FRACTIONAL"),
    "labelmap.dcm": lambda path: write_seg(path, "LABELMAP"),
    "rtstruct.dcm": write_rtstruct,
    "layers.seg.nrrd": write_slicer,
    "flat.seg.nrrd": lambda path: write_slicer(path, is_layered=False),
}


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int32, np.uint64, np.float32, np.float64])
@pytest.mark.parametrize("suffix", ["nrrd", "mha"])
def test_nrrd_and_mha_give_the_tensor_of_the_series(tmp_path, scan, suffix, dtype, is_packed):
    path = write_itk(tmp_path / f"a.{suffix}", VOXELS.astype(dtype), is_packed)
    assert np.array_equal(read_volume(path).voxels, VOXELS) and np.allclose(read_volume(path).affine, AFFINE)
    assert difference(pixels(VOLUMES, path), pixels(VOLUMES, scan)) <= 1
    path.write_bytes(path.read_bytes()[:-6])
    assert refusal(VOLUMES, path).code == "image_damaged"


@pytest.mark.parametrize("suffix", ["nrrd", "mha"])
def test_a_list_of_volumes_needs_a_choice(tmp_path, suffix):
    parts = [SimpleITK.ReadImage(write_itk(tmp_path / "a.mha", phantom(seed=seed)[0])) for seed in range(2)]
    SimpleITK.WriteImage(SimpleITK.Compose(parts), tmp_path / f"b.{suffix}")
    assert refusal(VOLUMES, tmp_path / f"b.{suffix}").code == "four_dimensions"
    assert np.array_equal(read_volume(tmp_path / f"b.{suffix}", SeriesRule(phase=2)).voxels, phantom(seed=1)[0])


def test_a_header_that_cannot_place_its_voxels_is_refused(tmp_path):
    nrrd.write(str(tmp_path / "bare.nrrd"), VOXELS)
    assert refusal(VOLUMES, tmp_path / "bare.nrrd").code == "orientation_unknown"
    for name in "a.mhd", "a.nhdr":
        assert "another file" in refusal(VOLUMES, write_itk(tmp_path / name, VOXELS)).cause
    path = write_itk(tmp_path / "a.mha", VOXELS)
    path.write_bytes(path.read_bytes().replace(b"22 17 9", b"9999 9999 9999"))
    assert refusal(VOLUMES, path).code == "image_too_large"


@pytest.mark.parametrize("name", DRAWINGS)
def test_a_drawn_mask_gives_the_tensor_of_the_same_mask_in_nifti(tmp_path, scan, name):
    drawing = DRAWINGS[name](tmp_path / name)
    expected = pixels(MASKED, scan, write_nifti(tmp_path / "mask.nii", marks("Tumour").astype(np.uint8), AFFINE))
    turned = write_nifti(tmp_path / "scan.nii", *writers.restack(VOXELS, AFFINE, (2, 0, 1), (1, 0, 1)))
    for source, segment in (scan, "tumour"), (turned, 2):
        rules = {"mask": SeriesRule(segment=segment)}
        found = prepare_case(MASKED, {"path": source}, drawing, rules).pixels
        assert difference(found, expected) <= 1
    for field, (_, content) in for_upload(MASKED, {"path": turned}, drawing, rules).files.items():
        (tmp_path / field).write_bytes(content)
    assert np.array_equal(pixels(MASKED, tmp_path / "path", tmp_path / "mask"), found)
    both = read_mask(drawing, [read_volume(scan)], SeriesRule(segment="*r"))
    assert both.voxels.sum() == (marks("Liver") | marks("Tumour")).sum()
    assert [segment.name for segment in list_segments(drawing)] == list(NAMES)
    assert refusal(MASKED, scan, drawing).choices == {"segment": ['1 "Liver"', '2 "Tumour"']}
    with pytest.raises(ImageError, match='no segment "Tum"'):
        read_mask(drawing, [read_volume(scan)], SeriesRule(segment="Tum"))


def test_a_value_of_a_label_map_is_a_segment(tmp_path, scan):
    path = write_itk(tmp_path / "a.mha", np.where(marks("Tumour"), 5, marks("Liver")).astype(np.uint8))
    assert np.array_equal(read_mask(path, [read_volume(scan)], SeriesRule(segment="5")).voxels, marks("Tumour"))


@pytest.mark.parametrize(
    ("write", "code"),
    [
        (lambda path: write_seg(path, FrameOfReferenceUID="1.2.9"), "mask_misplaced"),
        (lambda path: write_seg(path, PatientID="another"), "several_patients"),
        (lambda path: write_rtstruct(path, frame="1.2.9"), "mask_misplaced"),
        (lambda path: write_rtstruct(path, shift=0.5), "mask_misplaced"),
    ],
)
def test_a_drawing_on_another_scan_is_refused(tmp_path, scan, write, code):
    with pytest.raises(ImageError) as raised:
        read_mask(write(tmp_path / "mask"), [read_volume(scan)], SeriesRule(segment=2))
    assert raised.value.code == code


def test_a_mask_of_the_scans_shape_must_lie_where_the_scan_does(tmp_path):
    centred = np.diag([1.1, 1.7, 2.9, 1])
    centred[:3, 3] = -5
    scan, inside = write_nifti(tmp_path / "scan.nii", VOXELS, centred), marks("Liver").astype(np.uint8)
    shifted = centred + np.outer([4, 0, 0, 0], [0, 0, 0, 1])
    for voxels, affine in (inside, np.eye(4)), (inside.T, np.diag([-1, -1, 1, 1])), (inside, shifted):
        assert refusal(MASKED, scan, write_nifti(tmp_path / "mask.nii", voxels, affine)).code == "mask_misplaced"
    turned = write_nifti(tmp_path / "turned.nii", *writers.restack(inside, centred, (1, 0, 2), (1, 1, 0)))
    plain = write_nifti(tmp_path / "plain.nii", inside, centred)
    assert difference(pixels(MASKED, scan, turned), pixels(MASKED, scan, plain)) <= 1


def test_probabilities_are_cut_at_a_half_and_a_blurred_edge_is_not(tmp_path, scan):
    def read(voxels):
        return read_mask(write_nifti(tmp_path / "mask.nii", voxels, AFFINE), [read_volume(scan)], None).voxels

    inside = marks("Tumour")
    for outside in 0.001, 0.2 * marks("Liver"):
        assert np.array_equal(read(np.where(inside, 0.99, outside)), inside)
    blurred = np.where(inside, 1, 0.25 * np.roll(inside, 1, axis=0))
    assert np.array_equal(read(blurred), blurred) and read(0.25 * inside).any()
    for voxels, cause in (np.where(inside, 250.0, 1), "every voxel"), (np.where(inside, 0.3, 0.1), "none reaches"):
        with pytest.raises(ImageError, match=cause):
            read(voxels)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DRAWINGS)
def test_a_damaged_drawing_gives_a_mask_or_a_refusal_that_names_it(tmp_path, scan, name):
    whole, volume, random = DRAWINGS[name](tmp_path / name).read_bytes(), read_volume(scan), np.random.default_rng(0)
    expected = read_mask(tmp_path / name, [volume], SeriesRule(segment=2)).voxels
    for turn in range(40):
        content = bytearray(whole)
        at = random.integers(len(whole) - 8)
        content[at:] = b"" if turn % 2 else random.bytes(1) + whole[at + 1 :]
        (tmp_path / name).write_bytes(content)
        try:
            mask = read_mask(tmp_path / name, [volume], SeriesRule(segment=2))
            assert not turn % 2 or np.array_equal(mask.voxels, expected), at
        except ImageError as error:
            assert name in error.cause


@pytest.mark.parametrize("has_lengths", [True, False])
def test_a_structure_set_that_is_cut_off_is_refused(tmp_path, scan, has_lengths):
    path, volume = write_rtstruct(tmp_path / "a"), read_volume(scan)
    structures = dcmread(path)
    for element in structures.iterall():
        element.is_undefined_length = element.VR == "SQ" and not has_lengths
    structures.save_as(path)
    whole = path.read_bytes()
    for length in range(len(whole) // 2, len(whole) - 8, 11):
        path.write_bytes(whole[:length])
        with pytest.raises(ImageError):
            read_mask(path, [volume], SeriesRule(segment=2))
