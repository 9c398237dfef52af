"""The real app on a TLS port of loopback, and what a person does to a page."""

import re
import socket
import threading
from contextlib import contextmanager

import numpy as np
import uvicorn
from fastapi.testclient import TestClient
from playwright.sync_api import expect

from tests.server.harness import bearer, wait_for, write_picture
from wardround_server.api.cookies import CONSOLE_HEADER
from wardround_server.tls.certificates import ensure_certificate

MARKUP = '<img src=x onerror="alert(1)"> & <b>blue</b>'
LABELS = {"red": "red", "green": "green", "blue": MARKUP}
OWN_PAGE = {CONSOLE_HEADER: "1"}
PAGES = "/console/studies/colours"
_NOT_FOR_A_PAGE = re.compile(
    r'`|wardround (study|model|round|token|invite|predict)\b|--override|--pick|/docs|\{"|\^\[|Field required'
    r"|\((all parts|part \d+)\)|2\.25\.9999|[a-z]Error\b"
)
_WAY_TO = """target => {
    if (!target.isConnected) return "redrawn";
    if (target === document.activeElement) return "here";
    const isBefore = document.activeElement.compareDocumentPosition(target) & Node.DOCUMENT_POSITION_PRECEDING;
    return isBefore ? "Shift+Tab" : "Tab";
}"""


def write_site(folder, colours, seed):
    """Of each colour, 6 patients for testing, 12 for training and 6 held out."""
    folder.mkdir(parents=True)
    rows = ["path,label,patient,split"]
    for colour in colours:
        for split in ["test"] * 6 + ["train"] * 12 + ["val"] * 6:
            write_picture(folder / f"{len(rows)}.png", colour, (seed, len(rows)))
            label = LABELS[colour].replace('"', '""')
            rows.append(f'{len(rows)}.png,"{label}",p{len(rows)},{split}')
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


def ball(radius, seed):
    inside = radius > np.linalg.norm(np.indices((16, 16, 12)).T - (8, 8, 6), axis=-1).T
    return (400 * inside + np.random.default_rng(seed).uniform(0, 100, inside.shape)).astype(np.int16)


@contextmanager
def listening(app, state):
    certificate = ensure_certificate(state, [])
    options = {"lifespan": "off", "ws": "none", "log_config": None, "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(app, ssl_certfile=certificate, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            wait_for(lambda: server.started, "the server")
            yield f"https://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def with_cookie(app, token):
    """A client that has signed in, and holds nothing but its cookie."""
    client = TestClient(app, base_url="https://testserver")
    assert client.post("/console/sign-in", headers=bearer(token)).status_code == 204
    return client


def press(page, target, key="Enter"):
    """Reaches `target` with the Tab key alone."""
    element = target.element_handle()
    for _ in range(60):
        way = element.evaluate(_WAY_TO)
        if way == "here":
            return page.keyboard.press(key)
        if way == "redrawn":
            element = target.element_handle()
        else:
            page.keyboard.press(way)
    raise AssertionError(f"the keyboard does not reach {target}")


def type_in(page, label, text):
    press(page, page.get_by_label(label, exact=True), "Control+a")
    page.keyboard.insert_text(text)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def follow(page, target):
    with page.expect_navigation():
        press(page, target)


def sign_in(page, token):
    type_in(page, "Token", token)
    page.keyboard.press("Enter")
    expect(button(page, "Sign out")).to_be_visible()
    page.wait_for_load_state()


def come_back_to(page):
    """As on switching to its tab. It then looks for changes at once, and not within five seconds."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def check_words(text):
    assert not _NOT_FOR_A_PAGE.search(text), text


def check_page(page):
    """It fits a phone, every control and picture has a name, no label has become markup, and its words are its own."""
    check_words(page.locator("body").inner_text())
    wide = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360, page.url
    page.set_viewport_size(wide)
    nameless = "all => all.filter(each => !each.labels.length && !each.ariaLabel).map(each => each.outerHTML)"
    assert page.locator("input:not([type=hidden]), select, textarea").evaluate_all(nameless) == []
    assert page.locator("img:not([alt]), svg:not([aria-hidden], [aria-label]), img[src=x], b").count() == 0
    assert page.locator("h1").count() == 1
