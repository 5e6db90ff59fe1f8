"""Checks that the links and paths in the documentation, and the pages that the source names, exist."""

import re

import pytest

from tests.support.environment import REPOSITORY_ROOT

MARKDOWN_PATHS = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])
SOURCE_DIRECTORIES = (
    ".ci",
    "chain",
    "contracts",
    "docker",
    "edge_agent",
    "fog_gateway",
    "models",
    "scripts",
    "tests",
    "tools",
    "wire",
)
# Installed or generated files, and the fixtures that release 0.1.0 wrote.
EXCLUDED_DIRECTORIES = {"__pycache__", "node_modules", "release_0_1_0"}

for_each_page = pytest.mark.parametrize("page_path", MARKDOWN_PATHS, ids=lambda path: path.name)


def read_without_code_blocks(page_path):
    return re.sub(r"^```.*?^```$", "", page_path.read_text("utf-8"), flags=re.M | re.S)


def list_anchors(page_path):
    """Return the anchor that GitHub generates for each heading of `page_path`."""
    headings = re.findall(r"^#+ (.*)", read_without_code_blocks(page_path), re.M)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def is_valid_link(page_path, link):
    relative_path, _, anchor = link.partition("#")
    target_path = page_path.parent / relative_path if relative_path else page_path
    return target_path.exists() and (not anchor or anchor in list_anchors(target_path))


def iterate_source_files():
    for source_directory in SOURCE_DIRECTORIES:
        for directory, subdirectory_names, file_names in (REPOSITORY_ROOT / source_directory).walk():
            subdirectory_names[:] = set(subdirectory_names) - EXCLUDED_DIRECTORIES
            yield from (directory / file_name for file_name in file_names)


@for_each_page
def test_relative_links_and_anchors_exist(page_path):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", read_without_code_blocks(page_path))
    assert [link for link in links if not is_valid_link(page_path, link)] == []


@for_each_page
def test_repository_paths_in_backticks_exist(page_path):
    code_spans = re.findall(r"`([^`]+)`", read_without_code_blocks(page_path))
    prefixes = tuple(f"{directory}/" for directory in [*SOURCE_DIRECTORIES, "docs"])
    paths = [word for code_span in code_spans for word in code_span.split() if word.startswith(prefixes)]
    assert [path for path in paths if not (REPOSITORY_ROOT / path).exists()] == []


def test_pages_named_in_source_exist():
    references = [
        (source_path, page.decode())
        for source_path in iterate_source_files()
        for page in re.findall(rb"\bdocs/[\w-]+\.md", source_path.read_bytes())
    ]
    assert references
    assert [(source_path, page) for source_path, page in references if not (REPOSITORY_ROOT / page).exists()] == []
