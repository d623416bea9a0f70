"""What the docs point to exists: links, anchors and paths. The index and the table of settings are complete."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from atom_backend import envs

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
FOLDERS = ("atom_backend", "plugins", "configs", "docs", "scripts", "tests", ".ci", ".github")
FILES = [f"/{path.relative_to(ROOT).as_posix()}" for folder in FOLDERS for path in (ROOT / folder).rglob("*")]


def blocks(page):
    return MarkdownIt("js-default").parse(page.read_text(encoding="utf-8"))


def tokens(page):
    return [token for block in blocks(page) for token in block.children or [block]]


def anchors(page):
    """As GitHub makes them from headings."""
    parsed = blocks(page)
    headings = [parsed[place + 1] for place, block in enumerate(parsed) if block.type == "heading_open"]
    titles = ("".join(part.content for part in heading.children) for heading in headings)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def relative_links(page):
    addresses = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))
    return [address for address in addresses if address and not urlsplit(address).scheme]


def broken_links(page):
    for address in relative_links(page):
        name, _, anchor = unquote(address).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield address


def missing_paths(page):
    """A path starts at a top folder, or is the end of a source file's. NAME stands for any name."""
    code = " ".join(token.content for token in tokens(page) if token.type in ("code_inline", "code_block", "fence"))
    for word in re.findall(r"[\w./*-]+", code):
        if "/" in word and word.split("/")[0] in FOLDERS:
            is_made_by_a_run = "/." in word
            if not is_made_by_a_run and not any(ROOT.glob(word.replace("NAME", "*"))):
                yield word
        elif word.endswith((".py", ".cu", ".cuh")) and not any(file.endswith(f"/{word}") for file in FILES):
            yield word


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_anchors_exist(page):
    assert list(broken_links(page)) == []


# The changelog also names what has been removed.
@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=name_of)
def test_quoted_paths_exist(page):
    assert list(missing_paths(page)) == []


def test_those_checks_find_what_is_wrong(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `first` part\n\n[a](#the-first-part) [b](page.md#second) ![c](gone.png)\n\n"
        "| Files |\n| --- |\n| `decode/plan.py`, `decode/gone.py`, `scripts/test` |\n\n```sh\nscripts/gone --all\n```\n"
    )
    assert list(broken_links(page)) == ["page.md#second", "gone.png"]
    assert list(missing_paths(page)) == ["decode/gone.py", "scripts/gone"]


def test_the_index_lists_every_page():
    assert {page.name for page in MANUAL} - set(relative_links(ROOT / "docs/README.md")) == {"README.md"}


def test_the_table_of_settings_is_the_codes():
    declared = {each.name for each in vars(envs).values() if isinstance(each, envs.Choice | envs.Text)}
    assert set(re.findall(r"ATOM_\w+", (ROOT / "docs/serving.md").read_text(encoding="utf-8"))) == declared
