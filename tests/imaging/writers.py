"""One asymmetric phantom, and the many ways to store it."""

import zipfile

import imagecodecs
import nibabel
import numpy as np
import pytest
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

from wardround.errors import ImageError
from wardround.imaging.prepare import prepare_case
from wardround.protocol.study import Study

VOLUMES = Study(name="volumes", kind="volume", modality="MR", size_px=32, slices_per_plane=3)
IMAGES = Study(name="images", kind="image", size_px=32)
PATIENT = "PATIENT-4711"

ENCODERS = {
    uid.JPEGLosslessSV1: lambda frame: imagecodecs.jpeg8_encode(
        frame, lossless=True, predictor=1, bitspersample=8 * frame.itemsize
    ),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda frame: imagecodecs.jpeg2k_encode(frame, codecformat="j2k", reversible=True),
    uid.HTJ2KLossless: lambda frame: imagecodecs.htj2k_encode(frame, reversible=True),
    uid.JPEGExtended12Bit: lambda frame: imagecodecs.jpeg8_encode(frame, level=100, bitspersample=12),
}
LOSSLESS_SYNTAXES = [
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    *(syntax for syntax in ENCODERS if syntax != uid.JPEGExtended12Bit),
]


def changed(study, **settings):
    return Study.model_validate(study.model_dump() | settings)


def pixels(study, path, mask=None):
    return prepare_case(study, {"path": path}, mask).pixels


def refusal(study, path, mask=None):
    with pytest.raises(ImageError) as raised:
        pixels(study, path, mask)
    return raised.value


def difference(one, other):
    assert one.shape == other.shape
    return np.abs(one.astype(float) - other).max()


def phantom(degrees=0.0, seed=0):
    """Voxels and affine. No two sides or spacings are alike, and no mirror image is the same."""
    i, j, k = np.indices((22, 17, 9))
    voxels = 5 * i + 11 * j + 23 * k + np.random.default_rng(seed).integers(0, 60, i.shape)
    voxels[14:19, 3:9, 5:8] += 500
    turn = nibabel.eulerangles.euler2mat(*np.radians([degrees, degrees / 2, -degrees / 3]))
    return voxels.astype(np.uint16), nibabel.affines.from_matvec(turn * (1.1, 1.7, 2.9), (-20.5, 31, 7.25))


def picture():
    """Grey uint8 [rows, columns], from black to white."""
    values = phantom()[0][:, :, 6].astype(float)
    return np.rint(255 * (values - values.min()) / np.ptp(values)).astype(np.uint8)


def restack(voxels, affine, order, flips):
    """The same object in the world, stored along other axes."""
    for axis in np.flatnonzero(flips):
        voxels, affine = np.flip(voxels, axis), affine.copy()
        affine[:, 3] += affine[:, axis] * (voxels.shape[axis] - 1)
        affine[:, axis] *= -1
    return voxels.transpose(order), affine[:, [*order, 3]]


def write_nifti(path, voxels, affine, image_class=nibabel.Nifti1Image):
    image_class(voxels, affine).to_filename(path)
    return path


def dicom_image(frames, syntax=uid.ExplicitVRLittleEndian, photometric="MONOCHROME2", **attributes):
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.SOPClassUID, image.Modality, image.SeriesInstanceUID = uid.MRImageStorage, "MR", "1.2.3"
    image.PatientID = image.PatientName = PATIENT
    frames = np.ascontiguousarray(frames)
    image.set_pixel_data(frames, photometric, 8 * frames.itemsize)
    if syntax == uid.RLELossless:
        image.compress(syntax)
    elif syntax in ENCODERS:
        each = frames if "NumberOfFrames" in image else [frames]
        image.PixelData = encapsulate([bytes(ENCODERS[syntax](frame)) for frame in each])
        image["PixelData"].VR, image["PixelData"].is_undefined_length = "OB", True
    image.file_meta.TransferSyntaxUID = syntax
    image.update(attributes)
    return image


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def _geometry(affine, count):
    in_lps = affine[:3] * [[-1], [-1], [1]]
    spacing = np.linalg.norm(in_lps[:, :2], axis=0)
    cosines = (in_lps[:, :2] / spacing).T.ravel().round(6).tolist()
    positions = [(in_lps @ (0, 0, k, 1)).round(5).tolist() for k in range(count)]
    return cosines, spacing[::-1].round(6).tolist(), positions


def _stored(voxels):
    """Each slice with a slope and an intercept of its own."""
    for k in range(voxels.shape[2]):
        factor, shift = 1 + k % 2, 10 * k
        yield voxels[:, :, k].T * factor + shift, {"RescaleSlope": 1 / factor, "RescaleIntercept": -shift / factor}


def classic_series(voxels, affine, syntax=uid.ExplicitVRLittleEndian, **attributes):
    cosines, spacing, positions = _geometry(affine, voxels.shape[2])
    shared = {"ImageOrientationPatient": cosines, "PixelSpacing": spacing} | attributes
    return [
        dicom_image(frame, syntax, ImagePositionPatient=position, **rescale, **shared)
        for (frame, rescale), position in zip(_stored(voxels), positions, strict=True)
    ]


def enhanced_image(voxels, affine, syntax, order):
    cosines, spacing, positions = _geometry(affine, voxels.shape[2])
    frames, rescales = zip(*_stored(voxels), strict=True)
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=cosines)],
        PixelMeasuresSequence=[item(PixelSpacing=spacing)],
    )
    own = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=positions[k])],
            PixelValueTransformationSequence=[item(**rescales[k])],
        )
        for k in order
    ]
    return dicom_image(
        np.stack([frames[k] for k in order]),
        syntax,
        SOPClassUID=uid.EnhancedMRImageStorage,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=own,
    )


def write_dicom(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, images):
    for number, image in enumerate(images):
        image.InstanceNumber = number
        write_dicom(folder / f"IM{number:04}", image)
    return folder


def write_zip(path, folder):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, file.relative_to(folder.parent))
    return path
