"""The short fault run, and the plan of the long one."""

import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.faults.consortium import NotSurvived
from benchmarks.faults.plan import KILLS, PHASES, SHORT, full_plan
from benchmarks.faults.run import consortium_for, survive


@pytest.mark.skipif(sys.platform != "linux", reason="the fault run needs Linux")
def test_a_study_whose_processes_are_killed_ends_as_an_undisturbed_one(tmp_path):
    try:
        with consortium_for(SHORT, tmp_path) as consortium:
            trusting = survive(consortium, SHORT, "trusting", print)
            outcome = survive(consortium, SHORT, "standard", print)
    except NotSurvived as error:
        pytest.fail("\n\n".join([str(error), *(f"{log.name}:\n{log.read_text()}" for log in tmp_path.glob("*.log"))]))
    assert [each.version for each in outcome.rounds] == [1, 2]
    assert outcome.rounds[1].attempts > 1
    assert len(trusting.resumed_at) == 1


@given(st.integers(0, 2**32), st.booleans())
def test_every_seed_kills_each_process_in_each_phase_among_the_faults_asked_for(seed, on_postgres):
    plan = full_plan(seed, 96, on_postgres)
    faults = plan.faults
    kills = Counter((fault.kind, fault.phase) for fault in faults if fault.kind in KILLS)
    assert (len(faults), kills) == (96, {(kind, phase): 1 for kind in KILLS for phase in PHASES})
    assert plan == full_plan(seed, 96, on_postgres)
