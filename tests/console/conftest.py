import os
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.harness import LABELS, ball, listening, sign_in, write_site
from tests.imaging.writers import write_nifti
from tests.server.harness import InProcessLink, coordinator, study_settings

CHROMIUM_OPTIONS = [
    "--no-sandbox",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 60_000


@pytest.fixture(scope="package")
def hub(tmp_path_factory, tiny_backbone):
    """The admin's client of a coordinator at `url`. North taught version 1 two colours, and south version 2 a third."""
    root = tmp_path_factory.mktemp("console")
    with pytest.MonkeyPatch.context() as patch, coordinator(root / "state", InProcessLink(root / "sites")) as client:
        patch.delenv("WARDROUND_BACKBONE", raising=False)
        client.ok("POST", "/v1/studies", study_settings(tiny_backbone, labels=list(LABELS.values())))
        for seed, (site, colours) in enumerate({"north": ["red", "green"], "south": list(LABELS)}.items()):
            client.offer(site, client.enrol(site), write_site(root / site, colours, seed))
            assert client.ended(client.start_round(f"{site}/main"))["state"] == "succeeded"
        with listening(client.app, client.service.state) as client.url:
            yield client


@pytest.fixture(scope="package")
def lesions(hub, tmp_path_factory, tiny_backbone):
    """The folder from which east has taught the study `lesions` small and large balls, in t1 and t2 with a mask."""
    site = tmp_path_factory.mktemp("east")
    rows = ["t1,t2,mask,label,patient,split"]
    write_nifti(site / "mask.nii", (ball(5, 0) > 200).astype(np.uint8), np.eye(4))
    for index in range(16):
        write_nifti(site / f"{index}.nii", ball(2 + 3 * (index % 2), index), np.eye(4))
        rows.append(f"{index}.nii,{index}.nii,mask.nii,{('small', 'large')[index % 2]},p{index},train")
    (site / "labels.csv").write_text("\n".join(rows))
    settings = {"name": "lesions", "kind": "volume", "inputs": ["t1", "t2"], "mask": True, "slices_per_plane": 2}
    settings |= {"labels": ["small", "large"], "recipe": {"epochs": 0}}
    hub.ok("POST", "/v1/studies", study_settings(tiny_backbone, **settings))
    hub.offer("east", hub.enrol("east"), site, "lesions")
    assert hub.ended(hub.start_round("east/main", study="lesions"), "lesions")["error"] is None
    return site


@pytest.fixture(scope="module")
def browser():
    """For one module at a time, because Playwright holds this thread's event loop while it runs."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    expect.set_options(timeout=PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_OPTIONS) as it,
    ):
        yield it


@pytest.fixture
def visit(browser):
    """Signs in at an address. A script's error, a breach of the policy or a request elsewhere fails the test."""
    troubles = []

    def on_dialog(dialog):
        if dialog.type != "confirm":
            troubles.append(dialog.message)
        dialog.accept()

    def on_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            troubles.append(message.text)

    def on_request(request):
        if not request.url.startswith(("https://127.0.0.1:", "data:", "blob:", "file:")):
            troubles.append(request.url)

    def visit(url, token):
        context = stack.enter_context(browser.new_context(ignore_https_errors=True))
        context.set_default_timeout(PATIENCE_MS)
        context.on("dialog", on_dialog)
        context.on("weberror", lambda trouble: troubles.append(trouble.error))
        context.on("console", on_message)
        context.on("request", on_request)
        page = context.new_page()
        page.goto(url)
        if token:
            sign_in(page, token)
        return page

    with ExitStack() as stack:
        yield visit
    assert troubles == []
