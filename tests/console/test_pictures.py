"""The figures of a version, the rule for thin counts, and the model card."""

import subprocess
import sys

import numpy as np
import pytest
from bs4 import BeautifulSoup
from scipy.stats import binomtest

from tests.console.harness import MARKUP, PAGES
from tests.server.harness import STUDY, bearer
from wardround.protocol.results import Manifest
from wardround.protocol.study import Study
from wardround_server.console.card import contents_of
from wardround_server.console.figures import Results, Share
from wardround_server.console.pages import templates
from wardround_server.rounds.stored import CONTRIBUTIONS_FILE, read_contributions, write_contributions


def table(html, name):
    found = BeautifulSoup(html, "html.parser").find("table", attrs={"aria-label": name})
    return [[" ".join(cell.text.split()) for cell in row.select("th, td:not(.plot)")] for row in found("tr")]


def with_results(hub, *changes):
    """Version 2, as if its domains had reported this."""
    manifest = {name: value for name, value in hub.version(2).items() if name in Manifest.model_fields}
    domains = [
        domain | {"unfamiliar": [0, 0, 0], "test_patients": None} | change
        for domain, change in zip(manifest["domains"], changes, strict=True)
    ]
    return Manifest.model_validate(manifest | {"domains": domains})


def card(manifest):
    return templates.get_template("card_sections.html").render(contents_of(manifest))


@pytest.mark.parametrize(("right", "cases"), [(0, 5), (7, 9), (40, 40), (650, 927)])
def test_the_interval_is_wilsons(right, cases):
    assert Share(right, cases).interval == pytest.approx(binomtest(right, cases).proportion_ci(method="wilson"))


def test_the_card_pools_the_sites(hub):
    north = {"confusion": [[8, 2, 0], [3, 7, 0], [0, 0, 0]]}
    south = {"confusion": [[7, 3, 0], [0, 10, 0], [5, 0, 15]]}
    html = card(with_results(hub, north, south))
    assert table(html, "Recall per class")[1:] == [
        ["red", "75.0% 15 of 20", "53.1% to 88.8%"],
        ["green", "85.0% 17 of 20", "64.0% to 94.8%"],
        [MARKUP, "75.0% 15 of 20", "53.1% to 88.8%"],
        ["All classes", "78.3% 47 of 60", "66.4% to 86.9%"],
    ]
    assert [row[1:] for row in table(html, "Confusion matrix")[1:]] == [
        ["15", "5", "0", "0"],
        ["3", "17", "0", "0"],
        ["5", "0", "15", "0"],
    ]


def test_a_thin_site_or_class_has_no_figure_of_its_own_and_counts_in_the_total(hub):
    north = {"confusion": [[3, 0, 0], [0, 0, 0], [0, 0, 0]]}
    south = {"confusion": [[30, 0, 0], [0, 9, 0], [1, 0, 1]]}
    results = Results(with_results(hub, north, south))
    assert results.domains == {"north/main": "too few cases", "south/main": Share(40, 41)}
    assert results.accuracy == Share(43, 44)
    assert results.recalls == {"red": Share(33, 33), "green": Share(9, 9), MARKUP: "too few cases"}


def test_a_card_with_no_results_says_why(hub):
    silent = {"confusion": None}
    html = card(with_results(hub, silent | {"epsilon": 2.5}, silent | {"absent": "site_offline"}))
    assert [row[3:] for row in table(html, "Sites")[1:]] == [
        ["private", "private, epsilon 2.5"],
        ["did not answer (site_offline)", "trusting"],
    ]
    assert "no results to show" in html and "south/main took no part in this round (site offline)" in html


def words(html):
    return " ".join(BeautifulSoup(html, "html.parser").text.split())


def test_an_unfamiliar_case_counts_as_wrong_and_has_its_column(hub):
    north = {"confusion": [[10, 0, 0], [0, 10, 0], [0, 0, 0]], "unfamiliar": [10, 0, 0]}
    manifest = with_results(hub, north, {"confusion": None, "unfamiliar": None})
    results, html = Results(manifest), card(manifest)
    assert results.accuracy == results.domains["north/main"] == Share(20, 30)
    assert (results.recalls["red"], results.balanced_accuracy) == (Share(10, 20), 0.75)
    assert [row[-1] for row in table(html, "Confusion matrix")] == ["Unfamiliar: no label", "10", "0"]
    older = with_results(hub, north | {"unfamiliar": None}, {"confusion": None, "unfamiliar": None})
    assert "Unfamiliar" not in card(older), "a version that did not count them claims none"


def test_noise_is_marked_and_a_site_that_protects_its_patients_is_not_called_silent(hub):
    noisy = {"confusion": [[15, 5, 0], [5, 15, 0], [0, 0, 0]], "blurred": True, "deviation": 3, "policy": "standard"}
    manifest = with_results(hub, noisy, {"confusion": None, "withheld": True, "policy": "strict"})
    html = card(manifest)
    assert [row[3:] for row in table(html, "Sites")[1:]] == [
        ["about 75.0% 30 of 40, with noise", "standard"],
        ["kept back to protect its patients", "strict"],
    ]
    assert table(html, "Recall per class")[1] == ["red", "about 75.0% 15 of 20, with noise"]
    assert Results(manifest).accuracy.interval[0] < Share(30, 40).interval[0] - 0.05
    assert "These counts are blurred" in html and "blurred" not in card(with_results(hub, {}, {}))


def test_the_card_says_what_protects_each_domain_and_what_became_of_the_training(hub):
    manifest = with_results(hub, {"policy": "standard"}, {})
    said = words(card(manifest))
    assert "north/main: noise that each site measured" in said and "south/main: no noise" in said
    assert said.count(manifest.verdict.training) == 1 and "<dt>Training</dt>" in card(manifest)
    assert "fewer than 3 patients" in words(hub.get(f"{STUDY}/models/2/card").text)
    assert f"has not learnt {MARKUP}" in words(hub.get(f"{STUDY}/models/1/card").text)


def test_a_card_of_the_second_method_has_its_recipe(hub):
    manifest = with_results(hub, {}, {})
    settings = Study(name="colours", kind="image", method="drdn", drdn={"exemplars": 77})
    html = card(manifest.model_copy(update={"study": manifest.study.model_copy(update={"settings": settings})}))
    assert "exemplars 77" in html and "whole network" in html


def test_long_histories_come_in_pages_the_newest_first(hub, monkeypatch):
    monkeypatch.setattr("wardround_server.console.coordinator.ON_A_PAGE", 1)
    for name in "round", "version":
        newest, older = (hub.get(f"{PAGES}/{name}s{query}").text for query in ("", "?before=2"))
        assert f'id="{name}-2"' in newest and f'id="{name}-1"' not in newest and "?before=2" in newest
        assert f'id="{name}-1"' in older and f'id="{name}-2"' not in older and "Older" not in older


def test_the_grid_has_every_site_at_every_version(hub):
    grid = table(hub.get(f"{PAGES}/versions").text, "Accuracy of every site at every version")
    assert [row[0] for row in grid[1:]] == ["north/main", "south/main", "All sites"]
    assert "not in this version" in grid[2][1]
    for version in 1, 2:
        for row, domain in enumerate(hub.version(version)["domains"], 1):
            cases = np.sum(domain["confusion"]) + sum(domain["unfamiliar"])
            assert grid[row][version].endswith(f" {np.trace(domain['confusion'])} of {cases}")


def test_ranks_are_for_coordinators_and_a_version_may_have_none(hub):
    ranks = table(hub.get(f"{PAGES}/versions/2").text, "Adapter ranks of south/main")
    assert [row[0] for row in ranks[1:]] == ["Query, key and value", "Projection"]
    assert np.mean([list(map(int, row[1:])) for row in ranks[1:]]) == hub.version(2)["domains"][1]["mean_rank"]
    assert "Adapter ranks" not in hub.get(f"{PAGES}/versions/2", headers=bearer(hub.token("clinician"))).text
    assert "Adapter ranks" not in hub.get(f"{STUDY}/models/2/card").text

    path = hub.service.study("colours")[1] / CONTRIBUTIONS_FILE
    content = path.read_bytes()
    bare = {each.domain: each.model_copy(update={"factors": None}) for each in read_contributions(path.parent)}
    try:
        write_contributions(path.parent, bare)
        assert "No domain of this version sent an adapter" in hub.get(f"{PAGES}/versions/2").text
        path.write_bytes(content[:100])
        assert "missing or damaged" in hub.get(f"{PAGES}/versions/2").text
    finally:
        path.write_bytes(content)


def test_the_console_loads_no_torch():
    script = "import sys, wardround_server.console.mounting; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
