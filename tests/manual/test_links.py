"""Whatever the manual and the source point a reader to exists."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PACKAGES = ("shared/wardround", "client/wardround_client", "server/wardround_server", "cli/wardround_cli")
SOURCE_SUFFIXES = {".py", ".html", ".js", ".toml", ".yml", ".sh"}
MARKDOWN = MarkdownIt("commonmark").enable("table")


def links_in(page: Path) -> list[str]:
    spans = [span for block in MARKDOWN.parse(page.read_text("utf-8")) for span in block.children or ()]
    targets = [span.attrs.get("href") or span.attrs.get("src") for span in spans]
    return [target for target in targets if target and "://" not in target]


def anchors_in(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    blocks = MARKDOWN.parse(page.read_text("utf-8"))
    headings = [blocks[index + 1].content for index, block in enumerate(blocks) if block.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page: Path, link: str) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_exists(page):
    assert [link for link in links_in(page) if not leads_somewhere(page, link)] == []


def test_a_broken_link_or_anchor_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A site's `log`\n\n[good](#a-sites-log) [bad](page.md#other) ![bad](gone.png)\n")
    assert [link for link in links_in(page) if not leads_somewhere(page, link)] == ["page.md#other", "gone.png"]


def test_every_page_that_the_source_names_exists():
    files = [*ROOT.iterdir()]
    for folder in (*PACKAGES, "benchmarks", "deploy"):
        files.extend((ROOT / folder).rglob("*"))
    source = "\n".join(file.read_text("utf-8") for file in files if file.suffix in SOURCE_SUFFIXES)
    named = set(re.findall(r"(?<![\w/])docs/[\w/-]+\.(?:md|png|svg)", source))
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_file_on_the_tour_of_the_code_exists():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "CONTRIBUTING.md").read_text("utf-8"))
    assert named
    assert [path for path in named if not any((ROOT / folder / path).exists() for folder in ("", *PACKAGES))] == []
