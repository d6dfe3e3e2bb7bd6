"""Runs the examples of each page, in order, in a folder with pipelines/ and the tutorial's files.

| Fence | What is done |
|---|---|
| python | Run. The blocks of a page share their names. |
| toml | With nodes: checked, and run if one evaluates. It may name the nodes of the page's earlier blocks. |
| ANY title="FILE" | Written to the file. Python is then not run. |
| python no-run, toml no-run | Parsed only. |
| sh run | Its `lusi` and `lusi-run` lines are run. |
"""

import ast
import re
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from types import ModuleType

import pytest
import tomli
import tomli_w
from distributions import install_temporarily
from markdown_it import MarkdownIt

from lusi_engine import run_pipeline
from lusi_engine.cli import main
from lusi_engine.pipeline.document import read_pipeline_document
from lusi_engine.pipeline.resolve import resolve_pipeline

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


class DocumentationPage:
    def __init__(self, module):
        self.module, self.plugins, self.nodes = module, [], {}

    def run_block(self, info, text, location):
        language, *words = shlex.split(info) or [""]
        title = next((word.removeprefix("title=") for word in words if word.startswith("title=")), None)
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(text, encoding="utf-8")
        if language == "python":
            ast.parse(text, location)
            if not title and "no-run" not in words:
                exec(compile(text, location, "exec"), vars(self.module))
        elif language == "toml":
            if "nodes" in (tables := tomli.loads(text)) and "no-run" not in words:
                self.check_pipeline(tables)
        elif language == "sh" and "run" in words:
            for line in text.replace("\\\n", " ").splitlines():
                self.run_command(shlex.split(line, comments=True))

    def check_pipeline(self, tables):
        self.plugins = list(dict.fromkeys(self.plugins + tables.get("plugins", [])))
        nodes = self.nodes | tables["nodes"]
        path = Path("_example.toml")
        path.write_text(tomli_w.dumps(tables | {"plugins": self.plugins, "nodes": nodes}), encoding="utf-8")
        built = resolve_pipeline(read_pipeline_document(path)).nodes
        self.nodes = {name: table for name, table in nodes.items() if built[name].kind != "evaluate"}
        if len(self.nodes) < len(nodes):
            assert run_pipeline(path).tables

    def run_command(self, words):
        if words[:1] in (["lusi"], ["lusi-run"]):
            arguments = ["run", *words[1:]] if words[0] == "lusi-run" else words[1:]
            output = "_printed.txt"
            if ">" in arguments:
                *arguments, _, output = arguments
            with Path(output).open("w", encoding="utf-8") as file, redirect_stdout(file):
                assert main(arguments) == 0, shlex.join(words)


def parse_markdown(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text(encoding="utf-8"))


def find_code_blocks(path):
    return [token for token in parse_markdown(path) if token.type == "fence"]


def write_example_files():
    """Create the example files as a reader does: run the tutorial's first block, and write its titled
    blocks.
    """
    first, *others = find_code_blocks(ROOT / "docs" / "tutorial.md")
    tutorial = DocumentationPage(ModuleType("tutorial"))
    for block in (first, *(block for block in others if "title=" in block.info)):
        tutorial.run_block(block.info, block.content, "tutorial.md")


@pytest.fixture
def page(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "pipelines", tmp_path / "pipelines")
    monkeypatch.chdir(tmp_path)
    write_example_files()
    monkeypatch.setitem(sys.modules, "docs_page", module := ModuleType("docs_page"))
    with install_temporarily(
        tmp_path
    ):  # A page may import its own files, and the next page must not see them.
        yield DocumentationPage(module)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_page_examples_run(path, page):
    for block in find_code_blocks(path):
        location = f"{path.name}:{block.map[0] + 1}"
        try:
            page.run_block(block.info, block.content, location)
        except Exception as error:
            error.add_note(f"In the example at {location}.")
            raise


def find_anchors(path):
    tokens = parse_markdown(path)
    titles = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def find_links(path):
    parts = (part for token in parse_markdown(path) for part in token.children or ())
    return {part.attrs.get("href") or part.attrs.get("src") for part in parts} - {None}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_page_links_resolve(path):
    anchors = cache(find_anchors)
    for link in (link for link in find_links(path) if "://" not in link):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in find_links(ROOT / "README.md")}
    assert set(PAGES[1:]) <= linked
