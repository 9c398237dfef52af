"""Two versions are compared only on the cases that both have scored."""

from tests.console.test_pictures import with_results
from wardround_server.console.comparison import Comparison

GOOD = {"confusion": [[10, 0, 0], [0, 10, 0], [0, 0, 10]]}
POOR = {"confusion": [[5, 5, 0], [5, 5, 0], [0, 5, 5]]}


def test_a_site_that_was_offline_or_has_other_cases_changes_no_figure(hub):
    before = with_results(hub, GOOD, POOR)
    other_cases = POOR | {"domain": {"site": "south", "name": "main", "digest": "5f" * 32}}
    changes = {
        "no score in version 2": {"confusion": None, "absent": "site_offline"},
        "its cases have changed": other_cases,
    }
    for reason, south in changes.items():
        comparison = Comparison(before, with_results(hub, GOOD, south))
        assert comparison.left_out == {"south/main": reason}
        assert [[share.value for share in pair] for pair in comparison.recalls.values()] == [[1, 1]] * 3
    assert [each.accuracy.value for each in Comparison(before, with_results(hub, GOOD, GOOD)).shared] == [0.75, 1]
