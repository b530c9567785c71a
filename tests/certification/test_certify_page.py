"""The page of `certify` in a browser, and the escaping of names in it and in the CSV."""

import pytest

from browser import CHROMIUM, open_page

NAME = '=1+1"><img src=x onerror=alert(1)>{{7}}' + "w" * 100


@pytest.fixture
def certification(linear_problem, solver, tmp_path):
    (tmp_path / "classes.txt").write_text("".join(f"<b>name {index}\n" for index in range(5)))
    sources = [linear_problem.network, linear_problem.network.copy(tmp_path / f"{NAME}.onnx")]
    return linear_problem.certify("motion:length=2+gaussian:sigma=0.5", sources, classes="classes.txt")


def test_csv_escapes_spreadsheet_formulas(certification, linear_problem):
    assert {row["model"] for row in linear_problem.read_rows()} == {"net", f"'{NAME}"}


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
def test_page_is_self_contained_escapes_markup_and_fits_narrow_viewport(certification):
    accuracy = certification.comparisons[0].accuracies[0]
    with open_page(certification.page) as (page, requests, console_messages):
        assert requests == [certification.page.as_uri()] and not console_messages
        assert page.locator("script, [onerror], h4 b").count() == 0
        assert page.locator(".models h3").all_inner_texts() == ["net", NAME]
        assert page.locator("#gallery h4").first.inner_text().startswith("<b>name ")
        assert all(page.evaluate("[...document.images].map(image => image.naturalWidth)"))
        figures = [float(text.rstrip("%")) / 100 for text in page.locator(".figures strong").all_inner_texts()[:3]]
        assert figures == [accuracy.clean.fraction, accuracy.certified.fraction, accuracy.unfalsified.fraction]

        assert page.locator(".chart").count() == 2 and page.locator("polyline.solid").count() == 4
        first, *_, last = page.locator("polyline.solid").first.get_attribute("points").split()
        motion_count = sum(row.outcomes[0].certified_up_to == 2 for row in accuracy.rows)
        assert (first, last) == ("0,12.50", f"100,{100 - 100 * motion_count / 8:.2f}")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
