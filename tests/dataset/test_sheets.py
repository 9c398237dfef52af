"""A sheet as people save it gives the clean sheet's cases, or a message that names the cause."""

import csv
import unicodedata

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.dataset.folders import HEADER, NAMES, as_csv, kinds, refusal


def save_workbook(site, rows, change=lambda workbook: None):
    (site.folder / "labels.csv").unlink(missing_ok=True)
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    change(workbook)
    workbook.save(site.folder / "labels.xlsx")


def test_a_clean_sheet(site):
    report = site.check()
    assert (report["usable"], report["problems"]) == (24, [])
    assert report["classes"] == dict.fromkeys(NAMES, 12)
    assert report["splits"] == {"train": 20, "val": 0, "test": 4}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    delimiter=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["Labels, 2024; final"], []], [["sep=;"]], [["Site", "Graz"], ["", ""]]]),
    spell=st.sampled_from([str, str.upper, str.title, " {} ".format, "{}\xa0".format]),
    order=st.permutations(range(5)),
    random=st.randoms(use_true_random=False),
)
def test_any_way_to_save_it(site, encoding, delimiter, line_end, quoting, title, spell, order, random):
    clean = site.save().open().digest
    rows = [[*row, 'a "big" one, 5"; see | next'] for row in site.rows]
    random.shuffle(rows)
    table = [[spell(row[at]) for at in order] for row in [[*HEADER, "note"], *rows]]
    table.insert(3, [""] * 5)
    text = as_csv([*title, *table, []], delimiter=delimiter, lineterminator=line_end, quoting=quoting)
    report = site.write("labels.csv", text, encoding).check()
    assert (report["digest"], report["problems"]) == (clean, [])


@pytest.mark.parametrize(
    "spell",
    [
        "images\\{}.png",
        ".\\Images\\{}.PNG",
        "C:\\Users\\me\\study\\images\\{}.png",
        '"\\\\server\\share\\images\\{}.png"',
        "/Volumes/another machine/images/{}.png",
        "FOLDER/images/{}.png",
        "site/images/{}.png",
        "{}.png",
        "{}",
    ],
)
def test_any_way_to_type_a_path(site, spell):
    clean = site.open().digest
    for index, row in enumerate(site.rows):
        row[0] = spell.format(f"im{index}").replace("FOLDER", str(site.folder))
    report = site.save().check()
    assert (report["digest"], report["problems"]) == (clean, [])


def test_accents_as_macos_stores_them(site):
    clean = site.open().digest
    (site.folder / "images/im0.png").rename(site.folder / unicodedata.normalize("NFD", "images/größe.png"))
    site.rows[0][:2] = "images/größe.png", unicodedata.normalize("NFD", NAMES[0])
    report = site.save().check()
    assert (report["digest"], report["classes"]) == (clean, dict.fromkeys(NAMES, 12))


def test_a_name_that_fits_two_files_is_not_guessed(site):
    (site.folder / "images/im0.jpg").write_bytes(b"")
    site.rows[0][0] = "im0"
    assert ("ambiguous_path", 2) in kinds(site.save().check())


def test_cells_stay_text(site):
    for row, patient in zip(site.rows, ["007", "7", "NA", "1e3", '="0042"'], strict=False):
        row[2] = patient
    site.rows[7][2] = "7.0"
    assert {"007", "7", "7.0", "na", "1e3", "0042"} <= {case.patient for case in site.save().open().cases}


def test_a_workbook_is_read_as_it_shows(site):
    clean = site.open().digest

    def change(workbook):
        for cell in workbook.active["C"]:
            cell.number_format = "000"
        workbook.create_sheet("Notes", 0).append(["Ask about", "row 3"])

    save_workbook(site, [["Title"], [], HEADER, *([a, b, int(c), d] for a, b, c, d in site.rows)], change)
    report = site.check()
    assert (report["digest"], report["problems"]) == (clean, [])


def test_a_merged_cell_counts_for_each_of_its_rows(site):
    save_workbook(site, [HEADER, *site.rows], lambda workbook: workbook.active.merge_cells("C2:C4"))
    patients = {case.row: case.patient for case in site.open().cases}
    assert [patients[row] for row in (2, 3, 4, 5)] == ["000", "000", "000", "003"]


def test_labels_on_two_worksheets_need_a_choice(site):
    save_workbook(site, [HEADER, *site.rows], lambda workbook: workbook.create_sheet("Old").append(HEADER))
    assert refusal(site.check())[0] == "sheet_ambiguous"
    assert site.write("domain.toml", 'worksheet = "sheet"').check()["usable"] == 24


def test_totals_remarks_and_a_repeated_header_are_no_cases(site):
    extra = [["# checked twice"], HEADER, ["Total", "24", "", ""], ["Exported on 3 May"]]
    report = site.write("labels.csv", as_csv([HEADER, *site.rows, *extra])).check()
    assert (report["usable"], report["left_out"], list(report["classes"])) == (24, 0, sorted(NAMES))
    assert kinds(report) == [("remark", 26), ("remark", 28), ("remark", 29)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["images/im0.png", "nävus", " atypical", "000", "train"], "more cells than the header"),
        (["images/im0.png", "#N/A", "000", "train"], "#N/A"),
        (["images/im0.png", "nävus", "000", "fold 2"], "fold 2"),
        (["images/im0.png", "", "000", "train"], "label is empty"),
        (["", "nävus", "000", "train"], "path is empty"),
    ],
)
def test_a_faulty_row_is_counted_and_named(site, row, cause):
    report = site.write("labels.csv", as_csv([HEADER, row, *site.rows[1:]])).check()
    assert (report["usable"], report["left_out"], report["problems"][0]["row"]) == (23, 1, 2)
    assert cause in report["problems"][0]["cause"]


@pytest.mark.parametrize("later", ["", '"left, upper"'])
def test_an_open_quotation_mark_cannot_swallow_rows(site, later):
    notes = ["note", "", '"big', "", later, *[""] * 20]
    lines = [",".join([*row, note]) for row, note in zip([HEADER, *site.rows], notes, strict=True)]
    kind, cause = refusal(site.write("labels.csv", "\n".join(lines)).check())
    assert kind == "sheet_unreadable" and "row 3" in cause


def test_usual_column_names_need_no_settings(site):
    clean = site.open().digest
    assert site.save(["File Name", "Diagnosis", "Patient_ID", "Set"]).open().digest == clean


def test_columns_that_are_missing_or_in_doubt(site):
    kind, cause = refusal(site.save(["path", "Befund", "patient", "split"]).check())
    assert kind == "column_missing" and '"Befund"' in cause
    assert refusal(site.save(["path", "class", "diagnosis", "split"]).check())[0] == "column_ambiguous"
    assert refusal(site.save(["path", "label", "Label", "split"]).check())[0] == "column_ambiguous"
    assert refusal(site.write("labels.csv", "").check())[0] == "sheet_empty"


def test_two_sheets_need_a_choice(site):
    site.write("labels.tsv", "").write("~$labels.xlsx", "")
    assert refusal(site.check())[0] == "sheet_ambiguous"
    assert site.write("domain.toml", 'sheet = "labels.csv"').check()["usable"] == 24


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_settings_name_columns_and_map_labels(site, encoding):
    clean = site.open().digest
    for row in site.rows:
        row[1] = {NAMES[0]: "NZN", NAMES[1]: "Basaliom"}[row[1]]
    site.add("unklar", "900", "train").save(["Bild", "Befund", "Fall-Nr.", "Teil"])
    text = """ignore = ["Unklar"]
        columns = { path = "Bild", label = "befund", patient = "Fall-Nr.", split = "Teil" }
        labels = { nzn = "nävus", Basaliom = "basal cell carcinoma" }"""
    domain = site.write("domain.toml", text, encoding).open()
    assert (domain.digest, domain.left_out) == (clean, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('colums.label = "x"', "colums"),
        ('columns.lable = "x"', "lable"),
        ('columns.patient = "Fall"', 'no column "Fall"'),
        ('series.t2.description = "t2"', '"t2" under [series]'),
        ("label = ", "not TOML"),
        ("format = 2", "format 2"),
    ],
)
def test_wrong_settings_name_the_cause(site, text, cause):
    assert cause in refusal(site.write("domain.toml", text).check())[1]
