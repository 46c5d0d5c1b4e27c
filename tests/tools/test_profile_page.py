import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxkiln.tools.measure.peak import Peak
from onnxkiln.tools.profile.kernels import Kernel, Profile
from onnxkiln.tools.profile.layout import MOST_COLUMNS, place
from onnxkiln.tools.profile.page import render_page

MARKUP = '</script><img src=x onerror="document.title=1"><!-- $data &amp;'


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 30), max_size=3), max_size=30))
def test_steps_never_overlap_and_lie_below_what_they_read(reads):
    places = place(dict(enumerate(reads)))
    assert len(set(places.values())) == len(reads)
    for step, (row, column) in places.items():
        assert 0 <= column < MOST_COLUMNS
        assert all(places[source][0] < row for source in reads[step] if source < step)


def kernel(index, nodes):
    cost = 1 + index * 37 % 1000
    return Kernel(
        index,
        f"step{index}",
        "matmul",
        "int16" * (index % 2),
        nodes,
        ["MatMul", nodes[0]],
        [index - 1 - index % 2, index - 7],
        calls=1,
        seconds=cost * 1e-6,
        flops=index * 1000,
        bytes=5000,
        share=cost / 500500,
        of_peak=0.5,
    )


@pytest.fixture
def show(tmp_path):
    """Opens a profile in Chromium, and fails if the page has an error or fetches anything."""
    from playwright.sync_api import sync_playwright

    problems, path = [], tmp_path / "profile.html"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda r: r.url == path.as_uri() or problems.append(r.url))

        def show(title, kernels, peak):
            path.write_text(render_page(title, "headline", Profile(1, 3, peak, kernels)))
            page.goto(path.as_uri())
            return page

        yield show
    assert not problems


@pytest.mark.long
def test_a_thousand_kernels_can_be_sorted_filtered_and_traced_to_nodes(show):
    kernels = [kernel(index, [f"/layer.{index}/a", f"/layer.{index}/b"]) for index in range(1000)]
    page = show("big.onnx", kernels, Peak(1e11, 2e10))
    assert page.locator("#graph g").count() == 1000
    assert page.locator("#roofline circle").count() == 999  # The first does no arithmetic.
    first = page.locator("tbody tr:visible").first
    assert first.get_attribute("data-step") == "27"  # 27 * 37 is 999.
    page.get_by_role("button", name="Time").click()
    assert first.get_attribute("data-step") == "0"
    page.get_by_label("Filter").fill("LAYER.873/")
    assert page.locator("tbody tr:visible").count() == 1
    first.click()
    assert page.locator("#details li").all_inner_texts() == ["/layer.873/a", "/layer.873/b"]
    box, pane = (page.locator(s).bounding_box() for s in ("#graph g.selected", "#graph-pane"))
    assert pane["y"] < box["y"] < pane["y"] + pane["height"] and box["height"] > 30
    fills = [page.locator(f'g[data-step="{step}"] rect').get_attribute("fill") for step in (0, 27)]
    assert fills[0] != fills[1]


@pytest.mark.long
def test_names_stay_text(show):
    page = show(MARKUP, [kernel(1, [MARKUP])], None)
    assert page.title() == f"Profile of {MARKUP}"
    assert page.locator("#details li").all_inner_texts() == [MARKUP]
    assert page.locator("img").count() == 0


@pytest.mark.long
def test_a_model_without_kernels_still_has_a_page(show):
    assert "No kernel" in show("empty", [], None).locator("#roofline").text_content()
