"""Drives the demo's study through the REST API, as a coordinator and the hospitals would."""

import json
import shlex
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from wardround.errors import InputError, RoundError
from wardround.files import write_atomically
from wardround.protocol.labels import MAX_LABELS, Label, NewLabel, numbered
from wardround.protocol.methods import method_of
from wardround.protocol.replies import PolicyName
from wardround.protocol.results import Manifest
from wardround.protocol.study import Study, read_study
from wardround.protocol.views import RoundView
from wardround.rest.client import Client, route
from wardround_cli.coordinator.round import watch_round
from wardround_cli.demo.example import curl_command, write_example
from wardround_cli.demo.federation import Federation
from wardround_cli.simulation.data_folder import DataFolder, noise_key_of, read_data_folder
from wardround_cli.simulation.report import print_results
from wardround_cli.site.options import read_domain
from wardround_cli.terminal import note, say
from wardround_client import coordinator
from wardround_client.consent.account import set_noise_key
from wardround_client.consent.policy import Policy
from wardround_client.consent.proposal import Accepted, propose
from wardround_client.dataset.domain import Domain, label_names, label_refusal, open_domain
from wardround_client.history import history_of

_ANOTHER_STATE = "Name a new folder with --state, or leave --state out."
_ACCEPTED = Accepted(subtraction=True, exposure=True, whole_network=True)
_NOISE = "they add noise that hides each patient, and train no adapter. Small sites teach little under it"
_NETWORK = "but in this study they send a whole network, which no policy protects"
_MEANINGS: dict[PolicyName, str] = {
    "strict": _NOISE,
    "standard": _NOISE,
    "trusting": "they send exact statistics and train an adapter, from which patients can be recognised",
}


@dataclass
class Demo:
    root: Path
    data: DataFolder
    federation: Federation
    client: Client
    domains: dict[str, Domain]
    policy: Policy
    manifests: list[Manifest] = field(default_factory=list)

    @classmethod
    def begin(
        cls,
        stack: ExitStack,
        folder: Path | None,
        study_file: Path | None,
        state: Path | None,
        level: PolicyName | None,
    ) -> Self:
        """Checks the data, and reads its images while the processes start. `stack` stops them."""
        data = _checked(read_data_folder(folder, study_file)) if folder else None
        if study_file:
            read_study(study_file)
        root = _claim(stack, state)
        data = data or _checked(read_data_folder(_phantoms(root), study_file))
        federation = Federation(root, data.sites)
        policy, why = _policy(federation, level, is_synthetic=not folder)
        meaning = _NETWORK if method_of(data.study).sends_network else _MEANINGS[policy.level]
        say(f"The sites run under the policy {policy.level}, {why}: {meaning}.")
        stack.callback(federation.stop)
        say(f"Starting a coordinator and {len(data.sites)} site(s), over Flower and TLS on loopback.")
        started = ThreadPoolExecutor(max_workers=1).submit(_start, federation, data.study)
        domains = {
            name: read_domain(site, name, data.sites[name], data.study, _labels(data, name), policy)
            for name, site in federation.sites.items()
        }
        if not started.done():
            note("Waiting for the coordinator. It downloads the backbone if it has no copy.")
        client = started.result()
        federation.wait_for_sites(client)
        return cls(root, data, federation, client, domains, policy)

    def run_rounds(self) -> None:
        say(
            "The demo approves the study's terms for its own sites. A hospital does that with `wardround site approve`."
        )
        arriving: list[str] = []
        for number, name in enumerate(self.data.sites, start=1):
            arriving.append(name)
            round_ = self._earlier_round(arriving) or self._start_round(arriving)
            is_new = round_.version is None
            round_ = watch_round(self.client, self.data.study.name, round_.number)
            if _lacked_a_class(round_) and number < len(self.data.sites):
                say(f"A classifier needs two classes, so {name} waits, and arrives with the next site.")
                continue
            if round_.version is None and round_.error:
                self.federation.require_alive()
                error = round_.error
                raise RoundError(error.code, error.cause, f"{error.remedy} The logs are in {self.root}.")
            self.manifests.append(self.client.version(round_.study, round_.version))
            ending = round_.state if is_new else f"{round_.state} in an earlier run"
            say(f"Round {round_.number}, for {', '.join(arriving)}, {ending}. {self.manifests[-1].verdict.reason}")
            arriving = []
        print_results(self.manifests)
        if any(result.blurred or result.withheld for manifest in self.manifests for result in manifest.domains):
            say("To protect their patients, sites added noise to these or kept some back. `simulate` gives exact ones.")

    def finish(self, serve: bool) -> None:
        tokens = {"admin": self.federation.coordinator.admin_token_file.read_text().strip()}
        for role in ("coordinator", "clinician"):
            tokens[role] = self.client.create_token(f"demo-{role}", role).token
        ca_file, study = self.federation.coordinator.ca_file, self.data.study.name
        example = self._example(ca_file, tokens["clinician"]) if serve else None
        access = {"url": self.client.url, "ca_file": str(ca_file), "study": study, "tokens": tokens}
        write_atomically(self.root / "demo.json", json.dumps(access, indent=2).encode())
        if not example:
            say(f"To serve the model, repeat this with --state {shlex.quote(str(self.root))} and no --exit.")
            return
        say(f"Serving at {self.client.url} until Ctrl-C. Its tokens are in {self.root / 'demo.json'}.")
        say(f"Open {self.client.url} in a browser for the console, and sign in with one of these tokens:")
        for role in ("clinician", "coordinator"):
            say(f"  {role}: {tokens[role]}")
        say("The browser warns of the demo's own certificate; it is safe to go on to this address.")
        say(f"The clinician's page takes the case in {self.root / 'example'}.")
        for line in example:
            say(line)
        while True:
            time.sleep(1)
            self.federation.require_alive()

    def _earlier_round(self, arriving: list[str]) -> RoundView | None:
        """These sites' round from an earlier run with this state, unless another try could end differently."""
        for round_ in self.client.rounds(self.data.study.name):
            stands = round_.state not in ("failed", "cancelled") or _lacked_a_class(round_)
            if round_.domains == _domain_ids(arriving) and stands:
                self._require_same_data(arriving[-1])
                return round_
        return None

    def _require_same_data(self, name: str) -> None:
        site, domain = self.federation.sites[name], self.domains[name]
        for offered in site.offers():
            if offered.terms and offered.terms.cases_sha256 != domain.digest:
                cause = f"{self.root} holds a round on other cases than those in {self.data.sites[name]}."
                raise InputError("state_mismatch", cause, _ANOTHER_STATE)
            site.record(offered.model_copy(update={"folder": self.data.sites[name]}))

    def _start_round(self, arriving: list[str]) -> RoundView:
        """All but the last have approved already."""
        name = arriving[-1]
        site, folder, study = self.federation.sites[name], self.data.sites[name], self.data.study
        if self.data.labels_grow:
            self.client.add_labels(study.name, label_names(folder, study, self.client.labels(study.name)))
        pinned = coordinator.fetch_study(site, study.name)
        domain = open_domain(folder, study, pinned.labels, site.cache, history=history_of(site))
        offered = coordinator.offer(site, study.name, name, folder, domain)
        set_noise_key(site.root, noise_key_of(study))
        coordinator.approve(site, propose(site, offered, pinned, domain, self.policy), _ACCEPTED)
        return self.client.start_round(study.name, _domain_ids(arriving))

    def _example(self, ca_file: Path, token: str) -> list[str]:
        cases = [(name, case) for name in reversed(self.domains) for case in self.domains[name].cases]
        name, case = next((each for each in cases if each[1].split == "test"), cases[0])
        folder, cache = self.data.sites[name], self.federation.sites[name].cache
        files = write_example(self.data.study, folder, cache, case, self.root / "example")
        kind = "a held-out case" if case.split == "test" else "a training case"
        return [
            f"This classifies {kind} of {name}, whose label is {_labels(self.data, name)[case.label].name}:",
            curl_command(
                self.client.url + route("studies", self.data.study.name, "predictions"), ca_file, token, files
            ),
        ]


def _policy(federation: Federation, level: PolicyName | None, is_synthetic: bool) -> tuple[Policy, str]:
    """The sites' policy, and why it is that one."""
    offers = [offered for site in federation.sites.values() if site.has_joined() for offered in site.offers()]
    approved = [offered.terms.policy for offered in offers if offered.terms]
    if approved and level in (None, approved[0].level):
        return approved[0], "as in the earlier run"
    if approved:
        cause = f"{federation.coordinator.root.parent} holds a study under the policy {approved[0].level}."
        raise InputError("state_mismatch", cause, _ANOTHER_STATE)
    # Whoever runs the demo holds all the data, so no number of labels or rounds should stop it.
    policy = Policy(new_labels=MAX_LABELS, budget=10**6)
    if level:
        return policy.changed(level=level), "as --policy asks"
    if is_synthetic:
        return policy.changed(level="trusting"), "because phantoms need no protection"
    return policy, "which is a hospital's default"


def _domain_ids(sites: list[str]) -> list[str]:
    return [f"{name}/{name}" for name in sites]


def _lacked_a_class(round_: RoundView) -> bool:
    return round_.error is not None and round_.error.code == "too_few_classes"


def _claim(stack: ExitStack, state: Path | None) -> Path:
    root = (state or Path(tempfile.mkdtemp(prefix="wardround-demo-"))).expanduser().absolute()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        stack.enter_context(FileLock(root / "demo.lock", timeout=0))
    except Timeout:
        raise InputError("state_in_use", f"Another demo is using {root}.", _ANOTHER_STATE) from None
    except OSError as error:
        raise InputError("state_unusable", f"Cannot use {root}: {error.strerror}.", _ANOTHER_STATE) from None
    (root / "demo.json").unlink(missing_ok=True)
    say(f"The demo keeps its state and logs in {root}")
    return root


def _phantoms(root: Path) -> Path:
    from wardround_cli.demo.phantoms import write_phantom_study

    folder, partial = root / "phantoms", root / ".phantoms"
    say(f"The data is synthetic: MRI phantoms in {folder}. Results on it say nothing about real patients.")
    if not folder.exists():
        shutil.rmtree(partial, ignore_errors=True)
        write_phantom_study(partial)
        partial.rename(folder)
    return folder


def _checked(data: DataFolder) -> DataFolder:
    """Refuses all that can be refused without reading an image."""
    if data.defaults_note:
        say(data.defaults_note)
    for name, folder in data.sites.items():
        error = label_refusal(dict.fromkeys(label_names(folder, data.study), 1), _labels(data, name))
        if error:
            raise InputError(error.code, f"{folder}: {error.cause}", error.remedy)
    return data


def _labels(data: DataFolder, site: str) -> list[Label]:
    """Enough to read a site's folder before the coordinator has given its labels their ids."""
    if data.labels_grow:
        return numbered(NewLabel(name=name) for name in label_names(data.sites[site], data.study))
    return numbered(data.study.labels)


def _start(federation: Federation, study: Study) -> Client:
    client = federation.start()
    existing = [view.settings for view in client.studies()]
    if not existing:
        client.create_study(study)
    elif study not in existing and _as_pinned(study) not in existing:
        cause = f"{federation.coordinator.root} holds a study with other settings."
        raise InputError("state_mismatch", cause, _ANOTHER_STATE)
    return client


def _as_pinned(study: Study) -> Study:
    # This loads torch, which the demo's own process otherwise does without.
    from wardround.model.vit.backbone import pin_backbone

    return pin_backbone(study)[0]
