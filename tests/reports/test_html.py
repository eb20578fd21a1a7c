import shutil

import numpy as np
import pytest

import fastowl
from fastowl.learners.class_registry import ClassInfo
from fastowl.learners.outputs import Prediction
from fastowl.reports.galleries import select_class_galleries
from tests.factories import make_embeddings, make_labeled_images, write_class_directories
from tests.learners.cases import KNOWN_COLORS, LEARNER_FACTORIES, NEW_COLORS

XSS_LABEL = "<script>document.title='x'<"
XSS_FILE_NAME = '"><img src=x onerror="document.title=1">.png'


@pytest.mark.parametrize("name", LEARNER_FACTORIES)
def test_report_supports_every_learner(name, tiny_clip):
    learner = LEARNER_FACTORIES[name](tiny_clip).fit(*make_labeled_images(KNOWN_COLORS, 6))
    images, labels = make_labeled_images(KNOWN_COLORS, 2)
    page = fastowl.report(learner, images, labels=labels)
    assert "Accuracy: 100.0%" in page
    assert "<details open>" in page  # The named classes, as there is no discovered one.
    assert "need labeled images" in fastowl.report(learner, images[:1])


def test_report_supports_embeddings():
    owl, (embeddings, _) = fastowl.Owl(None), make_embeddings(range(3), 20)
    owl.discover(embeddings)
    page = fastowl.report(owl, embeddings)
    assert page.count("<circle") == 60
    assert "<img" not in page


@pytest.mark.parametrize(
    ("input_count", "flagged_count", "expected_typical", "expected_atypical"),
    [
        (1, 0, [0], []),
        (1, 1, [0], []),
        (5, 0, [4, 3, 2], [0, 1]),
        (60, 0, range(59, 47, -1), range(12)),
        (60, 30, range(59, 47, -1), [*range(4), *range(30, 38)]),
    ],
)
def test_gallery_holds_both_extremes(
    input_count, flagged_count, expected_typical, expected_atypical
):
    familiarity = np.arange(input_count, dtype=np.float32)
    prediction = Prediction(
        labels=["a"] * input_count,
        scores=np.ones_like(familiarity),
        unknown=familiarity < flagged_count,
        familiarity=familiarity,
        inputs=range(input_count),
    )
    (gallery,) = select_class_galleries([ClassInfo("a", 0, discovered=True)], prediction)
    assert gallery.typical_indices == list(expected_typical)
    assert gallery.atypical_indices == list(expected_atypical)


def test_page_renders_in_chromium(tiny_clip, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    owl = (
        fastowl.Owl(tiny_clip)
        .fit(*make_labeled_images(KNOWN_COLORS, 12))
        .rename({"red": XSS_LABEL})
    )
    directory = write_class_directories(
        tmp_path / "week", [*KNOWN_COLORS, *NEW_COLORS, "white"], 8, seed=1
    )
    (directory / "white/00.png").rename(directory / "white" / XSS_FILE_NAME)
    owl.discover(make_labeled_images(NEW_COLORS, 12)[0], 2)
    path = tmp_path / "page.html"
    fastowl.report(owl, directory, path, vocabulary=["<b>one</b>", "two"], clip=tiny_clip)

    with playwright.sync_playwright() as driver:
        page, urls = driver.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(path.as_uri())
        page.click("summary")
        assert [url for url in urls if not url.startswith("data:")] == [path.as_uri()]
        assert page.title() == "fastowl report"
        assert page.locator("script, b").count() == 0
        for text in (XSS_LABEL, "perhaps <b>one</b>", "not learned"):
            assert text in page.inner_text("body")
        images = page.evaluate("[...document.images].map(image => [image.alt, image.naturalWidth])")
        assert all(width for _, width in images)
        assert any(name.endswith(XSS_FILE_NAME) for name, _ in images)
        assert page.locator("circle").count() == 48

        sections = page.locator("section.class").all()
        assert len(sections) == len(owl.classes)
        for section in sections:
            typical_box = section.locator(".typical").bounding_box()
            atypical_box = section.locator(".atypical").bounding_box()
            assert atypical_box["y"] == typical_box["y"]
            assert atypical_box["x"] > typical_box["x"] + typical_box["width"]
        # No class is white, so those images are the outliers of their nearest class.
        assert page.locator('.atypical .flagged[title*="white"]').count() > 0
        assert page.locator('.typical figure[title*="white"]').count() < 8

        page.set_viewport_size({"width": 420, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
