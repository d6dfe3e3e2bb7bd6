"""The report in a real browser. Skipped without Playwright and Chromium."""

import base64
import os
import shutil

import numpy as np
import pandas as pd
import pytest

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH")

MARKUP = '</title></svg><b id="injected">$\\x$ & "数"</b>'


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-sandbox"] * as_root)
        yield browser
        browser.close()


def open_report(browser, path):
    """Open the report, and check that it loads every image from itself with no console message."""
    page, requests, console_messages = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto(path.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert not console_messages
    assert page.evaluate("[...document.images].every(image => image.complete && image.naturalWidth > 0)")
    for width in (380, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


def test_a_tables_page_has_every_part_and_keeps_users_text_as_text(browser, run_nodes, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({MARKUP: rng.normal(size=120), "b": rng.normal(size=120)})
    frame["kind"] = rng.choice([MARKUP, "plain"], 120)
    frame["y"] = np.where(frame["b"] + rng.normal(size=120) > 0, MARKUP, "_other")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    groups = {"use": "predicate.groups", "columns": ["kind"]}
    nodes = {
        MARKUP: {
            "use": "classifier.lusi",
            "kernel": {"use": "kernel.rbf"},
            "predicates": [groups],
            "solver": {"use": "solver.constrained"},
        },
        "comparison": {
            "use": "evaluate.compare",
            "data": {"use": "data.table", "path": "rows.csv", "target": "y"},
            "classifiers": [MARKUP],
            "split": {"use": "split.repeated", "train_rows": [30, 60], "repeats": 2},
        },
    }
    results = run_nodes(nodes, out=tmp_path / "out")
    page = open_report(browser, tmp_path / "out/report.html")
    titles = " | ".join(page.locator("figure h3").all_inner_texts())
    for part in (
        "Error with 60",
        "Learning curves",
        "Confusion",
        "Reliability",
        "Invariants",
        "Tuning",
        "Decision regions",
        "Worst mistakes",
    ):
        assert part in titles
    first = results["results"][0]
    name, size, error = page.locator("tbody tr").first.locator("td").all_inner_texts()[:3]
    assert (name, size) == (MARKUP, "30")
    assert error.split() == [
        f"{first['error']:.4f}",
        f"{first['error_low']:.4f}",
        "to",
        f"{first['error_high']:.4f}",
    ]
    assert page.locator("#pipeline svg rect").count() == 7
    assert page.locator("#injected, script").count() == 0
    chart = page.locator("figure:has-text('Confusion') img").get_attribute("src")
    assert "&lt;/title&gt;" in base64.b64decode(chart.partition(",")[2]).decode()


def test_errors_on_images_are_displayed_as_images(browser, run_nodes, untuned_classifier, tmp_path):
    underfitted = untuned_classifier | {"transforms": [], "kernel": {"use": "kernel.rbf", "delta": 0.001}}
    split = {"use": "split.repeated", "train_rows": [30], "repeats": 1, "test_rows": 200}
    comparison = {
        "use": "evaluate.compare",
        "data": {"use": "data.digits"},
        "classifiers": [underfitted],
        "show_values": True,
        "split": split,
    }
    run_nodes({"comparison": comparison}, out=tmp_path / "out")
    images = open_report(browser, tmp_path / "out/report.html").locator(".thumbnails img")
    assert images.count() > 10
    assert images.first.evaluate("image => [image.naturalWidth, image.width]") == [8, 88]
    assert " read as " in images.first.get_attribute("alt")
