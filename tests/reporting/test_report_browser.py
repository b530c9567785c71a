"""Test that report.html and report.csv escape user-supplied names, and that the page renders in a browser."""

import csv

import pytest

import dualvnn
from browser import CHROMIUM, open_page

MARKUP = '"><img src=x onerror=alert(1)>$_{'
FORMULA = "=1+1"


@pytest.fixture
def report(build_brightness_benchmark, save_result, tmp_path):
    """Return a report with HTML markup or a spreadsheet formula in every user-supplied or verifier-supplied name."""
    directory = build_brightness_benchmark(names=(f"a{MARKUP}", "b" * 200), network=FORMULA + MARKUP).directory
    save_result(directory, 0, "sat", [0.413, 0.1], name=f"@{MARKUP}")
    save_result(directory, 0, "unsat")
    save_result(directory, 1, "error", reason=f"-2+3{MARKUP}")
    (tmp_path / "classes.json").write_text('{"<script>cat</script>": 0, "<b>dog": 11}')
    return dualvnn.report(directory, classes="classes.json")


def test_csv_escapes_spreadsheet_formulas(report):
    with (report.directory / "report.csv").open(newline="") as file:
        first, unsound, error = csv.DictReader(file)
    assert (first["network"], first["run"]) == (f"'{FORMULA}{MARKUP}", f"'@{MARKUP}")
    assert (error["reason"], unsound["points"]) == (f"'-2+3{MARKUP}", "-150")


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
def test_page_is_self_contained_escapes_markup_and_fits_narrow_viewport(report):
    with open_page(report.page) as (page, requests, console_messages):
        assert requests == [report.page.as_uri()] and not console_messages
        assert page.locator("section").count() == page.locator("nav a").count() >= 6
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) >= 13 and all(widths)
        assert page.locator("script, [onerror]").count() == 0
        assert page.locator("#gallery h4").inner_text() == "<script>cat</script> → <b>dog"
        assert f"0/a{MARKUP} · {FORMULA}{MARKUP} · @{MARKUP}" in page.locator("#gallery").inner_text()
        assert f"-2+3{MARKUP}" in page.locator("#disagreements").inner_text()
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
