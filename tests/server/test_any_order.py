"""Offers, rounds, withdrawals, rollbacks and failures in seeded orders. Only the learning is left out."""

import random

import pytest

from tests.server.harness import STUDY, wait_for
from wardround.errors import RoundError
from wardround.protocol.domains import DomainRef
from wardround.protocol.results import DomainResult, Manifest, Trust, Verdict
from wardround_server import computing
from wardround_server.store.audit_chain import verify

SITES = "east", "west", "north"


def learn_nothing(chance):
    def run_round(study, number, arrivals, sites, parent, folder, leaving):
        built_on = parent and Manifest.model_validate_json((parent / "manifest.json").read_bytes())
        held = {result.domain.id: result.domain for result in built_on.domains} if built_on else {}
        held = {name: ref for name, ref in held.items() if name not in leaving} | {ref.id: ref for ref in arrivals}
        if chance.random() < 0.15:
            raise RoundError("link_down", "It broke.", "Mend it.")
        manifest = Manifest(
            version=number,
            parent=built_on and built_on.version,
            study=study,
            weights_sha256="",
            domains=[
                DomainResult(domain=ref, cases=1, left_out=0, mean_rank=None, confusion=None) for ref in held.values()
            ],
            verdict=Verdict(accepted=not arrivals or chance.random() < 0.8, candidate="merged", reason="By lot."),
            trust=Trust(min_probability=0, held_out_cases=0, max_distance=None, support=()),
        )
        folder.mkdir(parents=True)
        (folder / "manifest.json").write_text(manifest.model_dump_json())
        return manifest

    return run_round


def releases(version):
    return {DomainRef(**result["domain"]) for result in version.get("domains", ())}


@pytest.mark.parametrize("seed", range(4))
def test_no_order_of_events_keeps_or_publishes_a_withdrawn_release(taught, history, monkeypatch, seed):
    chance, offered, withdrawn = random.Random(seed), {DomainRef(**taught.version(1)["domains"][0]["domain"])}, set()
    monkeypatch.setattr(computing, "run_round", learn_nothing(random.Random(seed)))
    tokens = {site: history.tokens.get(site) or taught.enrol(site) for site in SITES}

    def offer(site):
        offered.add(ref := DomainRef(site=site, name="main", digest=chance.randbytes(32).hex()))
        taught.ok(
            "PUT", f"{STUDY}/domains/main", {"name": "main", "approved": True, "digest": ref.digest}, tokens[site]
        )

    def start(site):
        return taught.post(f"{STUDY}/rounds", json={"domains": [f"{site}/main"]})

    def withdraw(site):
        taught.withdraw(site)
        withdrawn.update(ref for ref in offered if ref.site == site)

    def publish(_):
        version = chance.choice(taught.ok("GET", f"{STUDY}/models"))["version"]
        response = taught.post(f"{STUDY}/models/{version}/publish", json={"override_reason": "By lot"})
        assert not (response.is_success and releases(response.json()) & withdrawn)

    def cancel(_):
        taught.post(f"{STUDY}/rounds/{taught.ok('GET', f'{STUDY}/rounds')[-1]['number']}/cancel")

    def settle(_):
        wait_for(lambda: all(round_["ended_at"] for round_ in taught.ok("GET", f"{STUDY}/rounds")), "the rounds")
        taught.kept()
        listed = taught.ok("GET", f"{STUDY}/models")
        holding = [version for version in listed if releases(version) & withdrawn]
        # Only a failed withdrawal leaves one, unpublished, to be tried again.
        assert len(holding) <= ("leaving" in taught.states().values())
        assert not any(version["published"] for version in holding)

    for site in SITES:
        offer(site)
    for event in chance.choices([offer, start, withdraw, publish, cancel, settle], [3, 6, 1.5, 2, 1, 2], k=50):
        event(chance.choice(SITES))
    settle(None)
    assert withdrawn and verify(taught.ok("GET", "/v1/audit?limit=1000"))
