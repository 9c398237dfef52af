"""What the browser makes of a file gives the same pixels as the file, and holds nothing that was written in it."""

import base64
import gzip

import nibabel
import nrrd
import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate, generate_frames

from tests.console.harness import PAGES
from tests.imaging import test_masks_and_formats as masks
from tests.imaging import writers
from tests.imaging.test_four_dimensions import write_4d
from tests.imaging.writers import IMAGES, VOLUMES, item, phantom, picture, write_dicom, write_series
from wardround.imaging.prepare import prepare_case
from wardround.imaging.series_rules import SeriesRule

NAME = "ROE-1961"
NAMED = {
    "PatientName": NAME,
    "PatientID": NAME,
    "SeriesDescription": NAME,
    "ProtocolName": NAME,
    "SequenceName": NAME,
    "WindowCenterWidthExplanation": NAME,
    "ICCProfile": NAME.encode(),
    "AcquisitionDate": "19610203",
    "StudyInstanceUID": "1.2.19610203",
    "OtherPatientIDsSequence": [item(PatientID=NAME)],
}
_STRIP = """async ([files, isMask]) => {
    const { scansIn, bareFiles } = await import("/console/static/case/scans.js");
    const { letters } = await import("/console/static/case/bytes.js");
    const { StandIns } = await import("/console/static/case/stand_ins.js");
    const decoded = (text) => new Blob([Uint8Array.from(atob(text), (letter) => letter.charCodeAt())]);
    const chosen = files.map(([name, text]) => ({ name, file: decoded(text) }));
    try {
        const [scan] = await scansIn(chosen, isMask);
        const bare = await bareFiles(scan, (window.standIns ??= new StandIns()));
        const encoded = async (file) => btoa(letters(new Uint8Array(await file.arrayBuffer())));
        return await Promise.all(bare.files.map(encoded));
    } catch (problem) {
        return problem.message;
    }
}"""


def stripped(page, source, is_mask=False):
    """The folder of what the page would send, or else its refusal."""
    paths = sorted(source.iterdir()) if source.is_dir() else [source]
    sent = page.evaluate(
        _STRIP, [[(path.name, base64.b64encode(path.read_bytes()).decode()) for path in paths], is_mask]
    )
    if isinstance(sent, str):
        return sent
    folder = source.with_name(f"{source.name}-sent")
    folder.mkdir()
    for number, text in enumerate(sent):
        (folder / str(number)).write_bytes(base64.b64decode(text))
    return folder


def names_anyone(source):
    contents = [path.read_bytes() for path in (source.iterdir() if source.is_dir() else [source])]
    contents += [gzip.decompress(content) for content in contents if content.startswith(b"\x1f\x8b")]
    return any(secret in content for content in contents for secret in (NAME.encode(), b"19610203", b"Tumour"))


def check(page, study, source, rule=None):
    sent = stripped(page, source)
    assert not isinstance(sent, str), sent
    assert not names_anyone(sent), source.name
    before, after = (prepare_case(study, {"path": each}, series={"path": rule}).pixels for each in (source, sent))
    assert np.array_equal(before, after), source.name


def with_private(image):
    image.private_block(0x0019, "ANOTHER MAKER", create=True).add_new(0x0C, "LO", NAME)
    image.private_block(0x0021, "A NEW MAKER", create=True).add_new(0x01, "UV", 19610203)
    image.preamble = NAME.encode().ljust(128)
    image.file_meta.SourceApplicationEntityTitle = NAME
    return image


def write_volumes(folder):
    voxels, affine = phantom(20)
    for syntax in writers.LOSSLESS_SYNTAXES:
        slices = writers.classic_series(voxels, affine, syntax, **NAMED)
        yield write_series(folder / syntax.name, map(with_private, slices))
    for syntax in uid.ImplicitVRLittleEndian, uid.JPEGLSLossless:
        enhanced = writers.enhanced_image(voxels, affine, syntax, range(9))
        enhanced.PerFrameFunctionalGroupsSequence[2].FrameContentSequence = [item(FrameComments=NAME)]
        yield write_dicom(folder / f"enhanced {syntax}", enhanced)
    for name, kind in {"a.nii": nibabel.Nifti1Image, f"{NAME}.nii.gz": nibabel.Nifti2Image}.items():
        image = kind(voxels, affine)
        image.header["descrip"] = image.header["aux_file"] = image.header["intent_name"] = NAME
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", NAME.encode()))
        with (gzip.open if name.endswith("gz") else open)(folder / name, "wb") as file:
            file.write(image.to_bytes() + NAME.encode())
        yield folder / name
    header = {"space": "right-anterior-superior", "space directions": affine[:3, :3].T, "content": NAME, "who": NAME}
    nrrd.write(str(folder / "a.nrrd"), voxels, header)
    yield folder / "a.nrrd"
    mha = masks.write_itk(folder / "a.mha", voxels)
    mha.write_bytes(mha.read_bytes().replace(b"NDims", f"Name = {NAME}\nNDims".encode()))
    yield mha


def write_pictures(folder):
    image = Image.fromarray(np.dstack([picture(), picture()[::-1], picture()[:, ::-1]]))
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010E: NAME})
    notes = {"exif": exif, "icc_profile": NAME.encode(), "xmp": NAME.encode()}
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", NAME)
    options = {
        "a.jpg": {"comment": NAME},
        "b.jpg": {"progressive": True, "restart_marker_blocks": 1},
        "c.jpg": {"format": "MPO", "save_all": True, "append_images": [image]},
        "d.jpg": {"exif": b"", "xmp": f'<x tiff:Orientation="3">{NAME}</x>'.encode()},
        "a.png": {"pnginfo": text},
        "a.webp": {},
        "a.tif": {},
        "b.tif": {"compression": "tiff_lzw"},
        "c.tif": {"compression": "jpeg"},
        "a.bmp": {},
    }
    for name, own in options.items():
        image.save(folder / name, **notes | own)
        with (folder / name).open("ab") as file:
            file.write(NAME.encode())
        yield folder / name
    compressed = writers.dicom_image(picture(), uid.JPEGLosslessSV1, **NAMED)
    (stream,) = generate_frames(compressed.PixelData)
    compressed.PixelData = encapsulate([stream[:2] + b"\xff\xfe\x00\x0a" + NAME.encode() + stream[2:]])
    yield write_dicom(folder / "comment.dcm", compressed)
    headless = dcmread(write_dicom(folder / "headless", writers.dicom_image(picture(), **NAMED)))
    headless.preamble = None
    del headless.file_meta
    headless.save_as(folder / "headless", implicit_vr=True)
    yield folder / "headless"


@pytest.mark.filterwarnings("ignore::UserWarning:highdicom")
def test_volumes_and_masks(hub, visit, lesions, tmp_path):
    page = visit(hub.url, hub.token("clinician", study="lesions"))
    for source in write_volumes(tmp_path):
        check(page, VOLUMES, source)
    early = {"AcquisitionDate": "19610203", "AcquisitionTime": "235959.5"}
    late = {"AcquisitionDate": "19610204", "AcquisitionTime": "000001"}
    check(page, VOLUMES, write_4d(tmp_path / "phases", late, early), SeriesRule(phase=1))
    b_values = ({"SequenceName": f"{NAME}_b{value}"} for value in (0, 800))
    check(page, VOLUMES, write_4d(tmp_path / "diffusion", *b_values), SeriesRule(b_value=800))

    scan = write_series(tmp_path / "scan", masks.slices())
    sent_scan, second = stripped(page, scan), {"mask": SeriesRule(segment=2)}
    for name in "binary.dcm", "rtstruct.dcm", "layers.seg.nrrd":
        mask = masks.DRAWINGS[name](tmp_path / name)
        sent = stripped(page, mask, is_mask=True)
        assert names_anyone(mask) and not names_anyone(sent)
        before = prepare_case(masks.MASKED, {"path": scan}, mask, second).pixels
        assert np.array_equal(before, prepare_case(masks.MASKED, {"path": sent_scan}, sent, second).pixels)


def test_pictures_and_what_cannot_be_stripped(hub, visit, tmp_path):
    page = visit(f"{hub.url}{PAGES}/classify", hub.token("clinician"))
    for source in write_pictures(tmp_path):
        assert names_anyone(source)
        check(page, IMAGES, source)
        source.write_bytes(source.read_bytes()[: source.stat().st_size // 3])
        if source.suffix != ".bmp":
            assert "Nothing was sent" in stripped(page, source), source.name
    Image.fromarray(picture()).save(tmp_path / "big.tif", big_tiff=True)
    assert "Nothing was sent" in stripped(page, tmp_path / "big.tif")
    Image.fromarray(picture()).save(tmp_path / "two.tif", save_all=True, append_images=[Image.fromarray(picture())])
    assert "several pages" in stripped(page, tmp_path / "two.tif")
