"""`predict --sheet` takes every sheet that `site check` takes, and those with no labels."""

import pytest

from tests.dataset.folders import HEADER, STUDY, as_csv, write_image, write_series
from tests.dataset.test_sheets import save_workbook
from tests.imaging.writers import VOLUMES
from wardround.cases.search import cases_from_sheet
from wardround.errors import InputError
from wardround.imaging.prepare import prepare_case


def found(site, sheet="labels.csv"):
    cases = cases_from_sheet(STUDY, site.folder / sheet).cases
    return [case.refusal.code if case.refusal else str(case.sources["path"].relative_to(site.folder)) for case in cases]


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("column", ["image_id", "Image Name", "IMAGEFILE", "Bild"])
def test_a_column_answers_to_the_same_names(site, column, width):
    site.write("domain.toml", 'columns.path = "Bild"' if column == "Bild" else "").save([column, *HEADER[1:]])
    assert site.check()["usable"] == 24
    assert found(site.save([column, *HEADER[1:width]])) == [row[0] for row in site.rows]


def test_labels_find_the_header_and_cost_no_case(site):
    site.rows[0][1:] = "#N/A", "", "fold 2"
    save_workbook(
        site, [["Folder", "D:/export"], HEADER, *site.rows], lambda book: book.create_sheet().append(["file"])
    )
    assert found(site, "labels.xlsx") == [row[0] for row in site.rows]


def test_a_sheet_need_not_follow_the_settings_of_the_labels(site):
    site.write("domain.toml", 'worksheet = "Final"\ncolumns = { path = "Bild", label = "Befund" }')
    assert found(site.write("new.csv", "image_id,file\n7,images/im7.png"), "new.csv") == ["images/im7.png"]
    with pytest.raises(InputError, match='no column "Bild"'):
        found(site.write("new.csv", "name\nimages/im7.png"), "new.csv")


def test_a_name_with_spaces_is_a_case_and_a_sentence_is_not(empty_site):
    names = ["Case01", "Case 02", "Total hip 3"]
    for seed, name in enumerate(names):
        write_image(empty_site.folder / name / "a.png", seed)
    empty_site.write("cases.csv", "\n".join(["folder", *names, "Case 04", "Exported on 3 May"]))
    assert found(empty_site, "cases.csv") == [*names, "missing"]


def test_accession_numbers_and_series_rules_give_the_pixels_that_a_round_gets(empty_site):
    for seed in range(4):
        header = {"PatientID": f"P{seed // 2}", "AccessionNumber": f"A{seed // 2}", "SeriesDescription": f"T{seed % 2}"}
        write_series(empty_site.folder / "DICOM", seed, 6, **header)
    empty_site.write("labels.csv", as_csv([["accession", "label", "split"], ["A1", "a", "train"]]))
    domain = empty_site.write("domain.toml", 'series.path.description = "T1"').open("a", VOLUMES, patients_per_class=1)
    (case,) = cases_from_sheet(VOLUMES, empty_site.folder / "labels.csv").cases
    with case.opened() as sources:
        assert (prepare_case(VOLUMES, sources, case.mask, case.rules).pixels == domain.pixels([0])[0]).all()
