import highdicom
import pytest
from pydicom import dcmread

from tests.imaging.writers import (
    IMAGES,
    PATIENT,
    VOLUMES,
    changed,
    classic_series,
    dicom_image,
    phantom,
    picture,
    write_dicom,
    write_nifti,
    write_series,
    write_zip,
)
from tests.reports.programs import complaints
from tests.reports.samples import EXAMINATION, LABELS, coded, examined, finding, items, prediction, unfamiliar
from wardround.errors import ImageError
from wardround.protocol.labels import Label
from wardround.reports.origin import read_origin
from wardround.reports.structured import dicom_bytes, structured_report

pytestmark = pytest.mark.filterwarnings("ignore:The string .* is unlikely to represent")


@pytest.fixture
def report_on(tmp_path):
    """The report as read back from its file, once both validators have passed it."""

    def make(source, answer=None, labels=LABELS, study=IMAGES):
        origin = read_origin(study, source if isinstance(source, dict) else {"path": source})
        (path := tmp_path / "report.dcm").write_bytes(
            dicom_bytes(structured_report(answer or prediction(labels), labels, origin))
        )
        assert complaints(path) == []
        return dcmread(path)

    return make


@pytest.fixture
def image_with(tmp_path):
    return lambda **more: write_dicom(tmp_path / "image.dcm", examined(dicom_image(picture()), **more))


def series(**attributes):
    return [examined(image, **attributes) for image in classic_series(*phantom())]


def referenced(report):
    sources = items(report, "Source of Measurement")
    return sorted(item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for item in sources)


def test_a_report_is_a_new_series_of_the_same_patient_and_examination(report_on, image_with):
    identity = {"PatientBirthDate": "19610203", "PatientSex": "F", "AccessionNumber": "A7", "IssuerOfPatientID": "H"}
    source = dcmread(path := image_with(**identity))
    report = report_on(path)
    for keyword in (*identity, "PatientID", "PatientName", "StudyInstanceUID"):
        assert report[keyword].value == source[keyword].value
    assert report.SeriesInstanceUID != source.SeriesInstanceUID and referenced(report) == [source.SOPInstanceUID]


def test_a_report_has_the_coded_answer_the_model_and_the_mark_of_research(report_on, image_with, tmp_path):
    report = report_on(image_with())
    (group,) = highdicom.sr.srread(tmp_path / "report.dcm").content.get_image_measurement_groups()
    assert (group.finding_type.scheme_designator, group.finding_type.value) == ("SCT", "372244006")
    assert [coded(item).value for item in items(report, "In the label set")] == ["372244006", "skin/0"]
    assert {
        coded(item.ContentSequence[0]).meaning: item.MeasuredValueSequence[0].NumericValue
        for item in items(report, "Probability")
    } == {"melanoma": 0.7, "nevus": 0.25, "cyst": 0.05}
    assert [items(report, f"Algorithm {name}")[0].TextValue for name in ("Name", "Version")] == [
        "wardround study skin",
        "7",
    ]
    assert (report.ContentQualification, report.VerificationFlag) == ("RESEARCH", "UNVERIFIED")
    assert "RESEARCH USE ONLY" in report.SeriesDescription and "Research use" in items(report, "Comment")[0].TextValue


def test_an_unfamiliar_image_is_given_no_class(report_on, image_with):
    report = report_on(image_with(), unfamiliar())
    assert finding(report).meaning == "unfamiliar image"
    assert items(report, "Warning")[0].TextValue == "It is unlike the others."
    assert not any(label.name.encode() in dicom_bytes(report) for label in LABELS)


@pytest.mark.parametrize(
    ("name", "code"),
    [("黒色腫" * 60, None), ("Nävus \\ <b>" + "é" * 60, "Schlüssel\\äöü"), ("x", "SCT:1234567891000119105")],
    ids=["long", "backslash", "long code"],
)
def test_any_label_and_study_name_is_kept_whole(report_on, image_with, name, code):
    labels = [LABELS[0], Label(id=1, name=name, code=code), LABELS[2]]
    report = report_on(image_with(), prediction(labels, study="urn" + "s" * 61), labels)
    assert name in items(report, "Conclusion")[0].TextValue and finding(report).meaning[:6] == name[:6]


@pytest.mark.parametrize(
    ("character_set", "name"), [("ISO_IR 100", "Prüfung^Zoë"), (["", "ISO 2022 IR 87"], "Shiken^Rei=試験^例")]
)
def test_a_name_in_another_character_set_stays_the_same(report_on, image_with, character_set, name):
    assert report_on(image_with(SpecificCharacterSet=character_set, PatientName=name)).PatientName == name


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_old_dates_are_rewritten_and_what_an_anonymiser_left_is_dropped(report_on, image_with):
    odd = {"StudyDate": "1994.11.05", "StudyTime": "11:20:00", "PatientBirthDate": "00000000", "PatientSex": "ANON"}
    report = report_on(image_with(PatientID=None, PatientName=None, **odd))
    assert [report[keyword].value for keyword in (*odd, "PatientID")] == ["19941105", "112000", "", "", ""]


@pytest.mark.parametrize("sop_class", ["1.2.840.10008.5.1.4.1.1.6", "1.2.392.200036.9125.1.1.2"])
def test_an_image_of_a_retired_or_private_class_gets_a_report(report_on, image_with, sop_class):
    report = report_on(image_with(SOPClassUID=sop_class, StudyDescription="Thorax"))
    (image,) = report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    assert (report.StudyDescription, image.ReferencedSOPClassUID) == ("Thorax", sop_class)


def test_only_the_series_that_was_read_is_referenced(report_on, tmp_path):
    read = series()
    write_series(tmp_path / "export" / "a", series(SeriesInstanceUID="1.2.4", SeriesDescription="localizer"))
    write_series(tmp_path / "export" / "b", read)
    write_series(tmp_path / "export" / "copy", series()[:2])
    report = report_on(write_zip(tmp_path / "export.zip", tmp_path / "export"), study=VOLUMES)
    (examination,) = report.CurrentRequestedProcedureEvidenceSequence
    assert [each.SeriesInstanceUID for each in examination.ReferencedSeriesSequence] == ["1.2.3"]
    assert referenced(report) == sorted(image.SOPInstanceUID for image in read)


def test_the_first_dicom_input_decides_the_examination(report_on, tmp_path):
    sources = {
        "prior": write_series(tmp_path / "prior", series(StudyInstanceUID="1.2.9", SeriesInstanceUID="1.2.8")),
        "map": write_nifti(tmp_path / "map.nii", *phantom()),
        "now": write_series(tmp_path / "now", series()),
    }
    report = report_on(sources, study=changed(VOLUMES, inputs=["map", "now", "prior"]))
    assert (report.PatientID, report.StudyInstanceUID, len(referenced(report))) == (PATIENT, EXAMINATION, 18)
    assert report.PertinentOtherEvidenceSequence[0].StudyInstanceUID == "1.2.9"


def test_images_that_cannot_be_referenced_are_refused(report_on, image_with, tmp_path):
    with pytest.raises(ImageError, match="lack StudyInstanceUID"):
        report_on(image_with(StudyInstanceUID=None))
    with pytest.raises(ImageError, match="not DICOM"):
        report_on(write_nifti(tmp_path / "volume.nii", *phantom()), study=VOLUMES)


@pytest.mark.realdata
@pytest.mark.parametrize(
    "name", ["series/ge", "series/siemens-enhanced", "series/non-isotropic", "single/693_J2KR.dcm", "single/SC_rgb.dcm"]
)
def test_scanners_files_get_valid_reports(report_on, real_data, name):
    path = real_data / "dicom" / name
    headers = [dcmread(file, stop_before_pixels=True) for file in (path.iterdir() if path.is_dir() else [path])]
    report = report_on(path, study=VOLUMES if path.is_dir() else IMAGES)
    assert referenced(report) == sorted({header.SOPInstanceUID for header in headers})
    assert (report.PatientID, report.StudyInstanceUID) == (headers[0].PatientID, headers[0].StudyInstanceUID)
