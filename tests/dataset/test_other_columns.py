import pytest

from tests.dataset.folders import HEADER, NAMES, STUDY
from wardround.cases.listing import open_listing
from wardround.errors import InputError
from wardround.protocol.labels import NewLabel, numbered
from wardround_client.dataset.domain import Domain
from wardround_client.dataset.loader import Loader


def carrying(site, *columns):
    listing = open_listing(site.folder, STUDY)
    listing.carry(columns)
    labels = numbered([NewLabel(name=name) for name in NAMES])
    return Domain(listing, Loader(listing, STUDY, site.state / "cache"), labels, lambda done: None)


def in_row_order(domain, column):
    return [cell for _, cell in sorted(zip((case.row for case in domain.cases), domain.column(column), strict=True))]


def test_other_columns_come_under_the_studys_names_and_leave_the_digest_alone(site):
    before = site.open().digest
    for row, cells in zip(site.rows, [["w", "61.0"], [" M ", "NA"], ["W"]], strict=False):
        row += cells
    site.save([*HEADER, "Geschlecht", "Age (years)"])
    site.write("domain.toml", '[subgroups]\nSex = {column = "geschlecht", values = {w = "F"}}\n')
    domain = carrying(site, "sex", "age_years", "scanner")
    assert in_row_order(domain, "sex")[:4] == ["F", "M", "F", ""]
    assert in_row_order(domain, "age_years")[:3] == ["61", "", ""]
    assert set(domain.column("scanner")) == {""}
    assert [(each.kind, "scanner" in each.cause) for each in domain.problems] == [("no_subgroup_column", True)]
    assert domain.digest == before


def test_two_columns_of_one_name_are_refused(site):
    with pytest.raises(InputError, match='columns 5 and 6 are both called "sex"'):
        carrying(site.save([*HEADER, "Sex", "sex"]), "sex")
