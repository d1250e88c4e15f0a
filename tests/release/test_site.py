"""The built site in Chromium. One file has all its tests, so that `.ci/run` builds it once."""

import io
import json
import re
import shutil
import subprocess
import sys
from urllib.parse import quote, unquote, urldefrag

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from helpers import views
from helpers.labbook.notebook_files import parse_notebook
from tests.material import ELECTIVES, LESSONS, ROOT
from tests.release.queries import AMBIGUOUS, DESCRIBED, NO_SYMPTOM, PASTED

REPOSITORY = "example/course"
COLAB = f"https://colab.research.google.com/github/{REPOSITORY}/blob/gh-pages/"
PHONE = {"viewport": {"width": 375, "height": 700}, "has_touch": True}
LABS = sorted(ROOT.glob("labs/[0-9]*.ipynb"))
each_lesson = pytest.mark.parametrize("lesson", LESSONS + ELECTIVES, ids=lambda path: path.stem)


def build(folder):
    """Each explorer gets one move of each control, and the settings that its answer names."""
    settings = ["-D", f"repository={REPOSITORY}", "-D", "explorer_states=checked"]
    command = [sys.executable, "-m", "sphinx", "-q", "-W", "-c", "docs", *settings, ".", folder]
    subprocess.run(command, cwd=ROOT, check=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    build(folder := tmp_path_factory.mktemp("site"))
    return folder


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def phone(browser):
    return browser.new_page(**PHONE, color_scheme="dark")


@pytest.fixture(scope="module")
def desktop(browser):
    return browser.new_page(viewport={"width": 1280, "height": 720})


def page_of(site, notebook):
    return site / notebook.relative_to(ROOT).with_suffix(".html")


def tagged(notebook, tag):
    return [c for c in nbformat.read(notebook, 4).cells if tag in c.metadata.get("tags", [])]


def test_the_site_is_whole_and_needs_no_network(site):
    pages = {path: path.read_text("utf-8") for path in site.rglob("*.html")}
    fetched = re.compile(r'<(?:script|img)[^>]* src="http|<link[^>]* href="http')
    assert not [path for path, html in pages.items() if fetched.search(html)]

    assert LESSONS and ELECTIVES and LABS
    for lesson in LESSONS + ELECTIVES:
        html = pages[page_of(site, lesson)]
        assert "This is a saved figure" not in html
        for image in re.findall("<img[^>]*>", html.partition("<article")[2]):
            assert re.search(r'alt="[^"]* [^"]*"', image), f"a figure in {lesson} has no alt text"
    assert "01_dataparallel_chunking.html#when-the-batch" in pages[site / "docs/questions.html"]
    for name in "memory.predict", "timing.read_trace", "timing.slow_hardware", "timing.RankTimes":
        assert f'id="helpers.{name}"' in pages[site / "docs/api.html"]
    assert "Alias for field" not in pages[site / "docs/api.html"]
    assert "syncbatchnorm" in (site / "searchindex.js").read_text("utf-8")
    for page in ROOT.glob("docs/*.md"):
        assert f'href="docs/{page.stem}.html"' in pages[site / "index.html"]
    for page, html in pages.items():
        for link in re.findall(
            r'<(?:a|img|link|script) [^>]*(?:href|src)="(?!\w+:|#)([^"]+)', html
        ):
            assert (page.parent / unquote(re.split("[#?]", link)[0])).is_file(), (page, link)


def search(site, page, query):
    page.goto(f"{(site / 'search.html').as_uri()}?q={quote(query)}")
    expect(page.locator(".search-summary")).to_contain_text(re.compile("finished|did not match"))
    return page.locator("ul.search li")


@pytest.fixture(scope="module")
def rows_for(site, browser):
    """Return a function that gives the text of the symptoms that a query finds, in order."""
    search(site, page := browser.new_page(), "batch")
    script = "query => findSymptoms(query).map(row => `${row.title} ${row.summary}`)"
    return lambda query: page.evaluate(script, query)


@pytest.mark.parametrize("query", PASTED | DESCRIBED)
def test_a_query_finds_its_row_first(rows_for, query):
    found = rows_for(query)
    assert found and (PASTED | DESCRIBED)[query] in found[0], found


@pytest.mark.parametrize("query", AMBIGUOUS)
def test_a_query_that_fits_several_rows_shows_the_likely_one(rows_for, query):
    assert any(AMBIGUOUS[query] in row for row in rows_for(query)[:3]), rows_for(query)


@pytest.mark.parametrize("query", NO_SYMPTOM)
def test_a_query_about_something_else_finds_no_row(rows_for, query):
    assert rows_for(query) == []


def test_every_row_is_found_by_its_own_words(site, desktop):
    search(site, desktop, "batch")
    missed = "SYMPTOMS.filter(row => !findSymptoms(row.title).some(r => r.anchor == row.anchor))"
    assert desktop.evaluate("SYMPTOMS.length") > 100 and desktop.evaluate(missed) == []


def test_the_first_result_leads_to_its_row(site, phone):
    search(site, phone, "training hangs at the end of an epoch").first.get_by_role("link").click()
    expect(phone.locator("tr:target")).to_contain_text("different numbers of batches")
    expect(phone.locator("tr:target")).to_be_in_viewport()


def test_a_page_comes_before_a_row_that_has_few_of_the_words(site, phone):
    results = search(site, phone, "grade a class")
    expect(results.first).not_to_have_class("kind-symptom")
    expect(results.last).to_have_class("kind-symptom")


def test_an_empty_search_points_to_the_symptoms(site, phone):
    expect(search(site, phone, "KeyError: no such thing as zyx")).to_have_count(0)
    phone.locator(".search-advice a").click()
    expect(phone.locator("h1")).to_contain_text("Symptoms")


def test_no_table_or_output_is_wider_than_a_phone(site, phone):
    too_wide = """() => [...document.querySelectorAll('table.docutils, .cell_output pre')]
        .filter(part => part.scrollWidth > part.parentElement.clientWidth + 1)
        .map(part => part.innerText.slice(0, 80))"""
    pages = [site / "index.html", *site.glob("docs/*.html"), *site.glob("notebooks/**/*.html")]
    for page in pages:
        phone.goto(page.as_uri())
        assert phone.evaluate(too_wide) == [], page.name
        assert phone.evaluate("document.documentElement.scrollWidth") == 375, page.name


def test_a_lessons_code_needs_no_scrolling_on_a_desktop(site, desktop):
    desktop.goto(page_of(site, LESSONS[6]).as_uri())
    cells = desktop.locator(".tag_experiment .cell_input pre")
    assert set(cells.evaluate_all("all => all.map(c => c.scrollWidth - c.clientWidth)")) == {0}


def expect_state(page, drawn, positions):
    state = drawn["states"][",".join(map(str, positions))]
    figure = page.locator(".explorer img")
    expect(figure).to_have_attribute("src", re.compile(f"/{state['file']}$"))
    expect(figure).to_have_accessible_name(state["alt"])
    expect(page.locator(".explorer").get_by_role("status")).to_have_text(state["title"])
    assert figure.evaluate("async image => { await image.decode(); return image.naturalWidth }")
    expect(figure).to_be_visible()
    return state["file"]


def set_controls(page, drawn, positions):
    for control, position in zip(drawn["controls"], positions, strict=True):
        element = page.locator(".explorer").get_by_label(control["name"], exact=True)
        if control["slider"]:
            element.fill(str(position))
            expect(element).to_have_attribute("aria-valuetext", control["options"][position])
        else:
            element.select_option(label=control["options"][position])


@each_lesson
def test_each_control_moves_and_the_answer_can_be_seen(site, phone, lesson):
    drawn = json.loads((site / "_explorers" / lesson.stem / "states.json").read_text("utf-8"))
    phone.goto(page_of(site, lesson).as_uri())
    now = list(drawn["start"])
    pictures = {expect_state(phone, drawn, now)}
    for index, control in enumerate(drawn["controls"]):
        element = phone.locator(".explorer").get_by_label(control["name"], exact=True)
        start, now[index] = now[index], (now[index] + 1) % len(control["options"])
        onwards = "ArrowRight" if control["slider"] else "ArrowDown"
        element.press(onwards if now[index] else "Home")
        pictures.add(expect_state(phone, drawn, now))
        now[index] = start
        set_controls(phone, drawn, now)
    assert len(pictures) > 1

    assert drawn["claimed"], "no claim checks the answer against a figure"
    for positions in drawn["claimed"]:
        set_controls(phone, drawn, positions)
        expect_state(phone, drawn, positions)


def test_the_front_page_opens_with_the_ways_in_and_the_diagram(site, phone):
    phone.goto((site / "index.html").as_uri())
    for way in "Start reading", "Install", "Run in Colab", "GitHub":
        expect(phone.locator(".ways-in").get_by_text(way)).to_be_in_viewport(ratio=1)
    expect(phone.locator(".explorer img")).to_be_in_viewport()
    expect(phone.locator(".explorer img")).to_have_accessible_name(re.compile("Optimizer state"))
    expect(phone.locator(".cards li")).to_have_count(len(LESSONS + ELECTIVES) + 1)
    for page in "index", "docs/install":
        phone.goto((site / f"{page}.html").as_uri())
        expect(phone.locator("article")).to_contain_text(
            f"git clone https://github.com/{REPOSITORY}"
        )


def test_next_leads_through_the_capstone(site, desktop):
    desktop.goto(page_of(site, LESSONS[-1]).as_uri())
    for title in "Lab 10", "11 · ":
        desktop.locator("a.next-page").click()
        expect(desktop.locator("h1")).to_contain_text(title)


def test_no_page_speaks_of_what_only_a_notebook_has(site):
    only_there = r"Shift\+Enter|NBVAL_|[Dd]ouble-click|My prediction|require_cell_above|cells again"
    for page in [
        *site.glob("slides/*.html"),
        *(page_of(site, n) for n in LESSONS + ELECTIVES + LABS),
    ]:
        assert not re.findall(only_there, page.read_text("utf-8")), page


@pytest.mark.parametrize(("theme", "is_dark"), [("light", False), ("dark", True)])
def test_a_figure_has_the_background_of_the_theme(site, browser, theme, is_dark):
    page = browser.new_page(color_scheme=theme)
    page.goto(page_of(site, LESSONS[1]).as_uri())
    for figure in page.locator(".tag_figure img").first, page.locator(".explorer img"):
        corner = Image.open(io.BytesIO(figure.screenshot())).convert("L").getpixel((3, 3))
        assert corner < 40 if is_dark else corner == 255
    page.close()


def test_a_tap_on_a_slider_shows_what_pytorch_does(site, phone):
    phone.goto(page_of(site, LESSONS[1]).as_uri())
    slider = phone.get_by_label("global batch", exact=True)
    box = slider.bounding_box()
    # The thumb is 16 px wide, and 13 is step 12 of 19.
    slider.tap(position={"x": 8 + (box["width"] - 16) * 12 / 19, "y": box["height"] / 2})
    chunks = [chunk.tolist() for chunk in torch.arange(13).chunk(4)]
    title = "A batch of 13 on 4 devices: chunks of [4, 4, 4, 1], and 0 idle"
    right = views.scatter_gather(chunks, 4, title)
    figure = phone.locator(".explorer img")
    expect(figure).to_have_accessible_name(right.alt)
    shown = Image.open(site / "notebooks" / figure.get_attribute("src"))
    assert shown.tobytes() == Image.open(io.BytesIO(right.png())).convert("RGB").tobytes()

    slider.press("End")  # This build did not draw it, and must not show the picture for 13.
    expect(figure).to_be_hidden()
    expect(phone.locator(".explorer").get_by_role("status")).to_contain_text("no figure")


def test_a_phone_shows_a_figure_large_or_whole(site, phone):
    phone.goto(page_of(site, LESSONS[1]).as_uri())
    figure = phone.locator(".cell_output img").first
    assert figure.bounding_box()["width"] > 600
    assert phone.evaluate("document.documentElement.scrollWidth") == 375
    phone.get_by_role("button", name="show the whole figure").first.tap()
    assert figure.bounding_box()["width"] < 375


def test_with_no_javascript_the_figures_show_and_their_code_is_folded(site, browser):
    page = browser.new_page(java_script_enabled=False)
    page.goto(page_of(site, lesson := LESSONS[1]).as_uri())
    expect(page.locator(".explorer img")).to_be_visible()
    expect(page.locator(".explorer img")).to_have_accessible_name(re.compile("^A batch of 10 on 4"))
    expect(page.locator(".tag_figure img:visible")).to_have_count(len(tagged(lesson, "figure")))
    expect(page.locator(".tag_hide-input .cell_input:visible")).to_have_count(0)
    expect(page.locator(".tag_experiment .cell_input").first).to_be_visible()
    page.get_by_text("Show the code").first.click()
    expect(page.locator(".tag_hide-input .cell_input:visible")).to_have_count(1)
    page.close()


def download_of(site, notebook):
    page = page_of(site, notebook)
    return page.with_name(re.search(r'href="([^"]*)" download', page.read_text("utf-8"))[1])


def test_downloads_have_different_names_and_no_link_to_a_missing_file(site):
    downloads = [download_of(site, notebook) for notebook in LESSONS + ELECTIVES + LABS]
    assert len({path.name for path in downloads}) == len(downloads)
    for path in downloads:
        nbformat.validate(notebook := nbformat.read(path, 4))
        text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
        for link in re.findall(r"\]\(([^)\s]*)\)", text):
            assert link.startswith("https://"), (path, link)
            address, anchor = urldefrag(link)
            if (on_site := address.removeprefix("https://example.github.io/course/")) != address:
                assert not anchor or f'id="{anchor}"' in (site / on_site).read_text("utf-8"), link


def test_a_download_runs_alone_and_installs_the_course_only_if_it_is_missing(site, tmp_path):
    notebook = nbformat.read(download_of(site, LESSONS[1]), 4)
    no_pip = "get_ipython().register_magic_function(lambda line: print(line), magic_name='pip')"
    missing = "import importlib.metadata; importlib.metadata.distributions = lambda name: []"
    extra = map(nbformat.v4.new_code_cell, (missing, notebook.cells[0].source))
    notebook.cells = [nbformat.v4.new_code_cell(no_pip), *notebook.cells, *extra]
    cells = NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute().cells
    assert cells[1].outputs == []
    assert f"https://github.com/{REPOSITORY}/archive/HEAD.zip" in cells[-1].outputs[0].text


def test_each_notebook_has_a_copy_for_colab(site):
    for notebook in LESSONS + ELECTIVES + LABS:
        path, html = notebook.relative_to(ROOT), page_of(site, notebook).read_text("utf-8")
        assert f'href="{COLAB}colab/{path.as_posix()}"' in html

        copy = nbformat.read(site / "colab" / path, 4)
        nbformat.validate(copy)
        assert f"git+https://github.com/{REPOSITORY}" in copy.cells[0].source
        text = "\n".join(cell.source for cell in copy.cells if cell.cell_type == "markdown")
        for link in re.findall(r"\]\(([^)\s]*)\)", text):
            address, anchor = urldefrag(link)
            if address.startswith(COLAB) or not address:
                target = site / (address.removeprefix(COLAB) or f"colab/{path}")
                headings = [c for c in nbformat.read(target, 4).cells if c.source.startswith("#")]
                assert not anchor or anchor in [f"scrollTo={c.metadata.id}" for c in headings[1:]]
            else:
                assert address.startswith("https://"), link
                on_site = address.removeprefix("https://example.github.io/course/")
                assert on_site == address or (site / on_site).is_file()


def test_the_install_cell_runs_only_on_colab_and_is_never_graded(site):
    for lab in LABS:
        for path in download_of(site, lab), site / "colab" / lab.relative_to(ROOT):
            ours, theirs = (
                parse_notebook(lab.read_bytes()),
                parse_notebook(copy := path.read_bytes()),
            )
            code = [source.replace("# @title ", "# ") for source in theirs.sources("code")]
            assert (theirs.copy_of, code) == (ours.copy_of, ours.sources("code"))

    install = nbformat.reads(copy.decode(), 4).cells[0].source
    no_pip = "get_ipython().register_magic_function(lambda line: print(line), magic_name='pip')"
    sources = no_pip, install, "sys.modules['google.colab'] = sys", install
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    _, elsewhere, _, on_colab = NotebookClient(notebook).execute().cells
    assert elsewhere.outputs == []
    assert on_colab.outputs[0].text == f"install --quiet git+https://github.com/{REPOSITORY}\n"


@each_lesson
def test_the_slides_have_every_core_round_and_misconception(site, lesson):
    html = (site / "slides" / f"{lesson.stem}.html").read_text("utf-8")
    cells = nbformat.read(lesson, 4).cells
    core = cells[: cells.index(tagged(lesson, "explorer")[0])]
    rounds = sum("predict" in cell.metadata.get("tags", []) for cell in core)
    kinds = " ".join(re.findall(r'<section data-kind="(\w+)"', html))
    other = "( terms| code| figure)*"
    one_round = f" vote( experiment)? answer figure{other}"
    pattern = f"title{other}({one_round}){{{rounds}}} explore answer{other} summary"
    assert rounds and re.fullmatch(pattern, kinds)

    table = (ROOT / "docs/teaching.md").read_text("utf-8").split("## Misconceptions")[1]
    rows = table.split("\n## ")[0].count(f"/{lesson.name}")
    assert html.split("</section>")[0].count("Many learners think") == rows > 0


def open_deck(site, page, name):
    page.goto((site / "slides" / f"{name}.html").as_uri())
    expect(page.locator(".reveal.ready")).to_be_visible()
    return page.locator("section.present")


# For each slide: its text, and whatever is too small, outside its place, or missing.
INSPECT = """() => Reveal.getSlides().map((slide, index) => {
    Reveal.slide(index);
    const body = slide.querySelector(".body"), faults = [];
    const texts = document.createTreeWalker(slide, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const text = texts.currentNode, parent = text.parentElement, range = new Range();
        const hidden = !parent.checkVisibility() || parent.matches(".figure-title");
        if (hidden || !text.data.trim()) continue;
        range.selectNode(text);
        const box = range.getBoundingClientRect();
        const frame = (body.contains(text) ? body : slide).getBoundingClientRect();
        const size = parseFloat(getComputedStyle(parent).fontSize) * Reveal.getScale();
        if (size < 24) faults.push(`small: ${text.data}`);
        if (box.top < frame.top - 2 || box.bottom > frame.bottom + 2 || box.right > 1280)
            faults.push(`outside: ${text.data}`);
    }
    for (const image of body.querySelectorAll("img")) {
        const shape = image.naturalWidth / image.naturalHeight;
        const drawn = Math.min(image.offsetWidth, image.offsetHeight * shape);
        if (!(drawn >= 736)) faults.push(`a figure is smaller than in a notebook: ${drawn}`);
    }
    if (!body.innerText.trim() && !body.querySelector("img")) faults.push("empty");
    return { page: index + 1, text: body.innerText, faults };
})"""


@pytest.mark.parametrize("name", [*(path.stem for path in LESSONS + ELECTIVES), "90_minutes"])
def test_every_slide_fits_and_can_be_read_from_the_back(site, desktop, name):
    open_deck(site, desktop, name)
    slides = desktop.evaluate(INSPECT)
    assert len(slides) > 10 and [slide for slide in slides if slide["faults"]] == []


def test_text_that_does_not_fit_goes_on_to_further_slides(site, desktop):
    words = [f"word{number}" for number in range(90)]
    rows = "".join(f"<tr><td>{word}</td></tr>" for word in words[:30])
    items = "".join(f"<li>{word}</li>" for word in words[30:60])
    lines = "".join(f"<div>{word}</div>" for word in words[60:])
    body = (
        f'<table><tbody>{rows}</tbody></table><ol>{items}</ol><div class="divisible">{lines}</div>'
    )
    deck = (site / "slides/90_minutes.html").read_text("utf-8")
    long = site / "slides/long.htm"
    long.write_text(deck.replace('<div class="body">', f'<div class="body">{body}', 1), "utf-8")
    desktop.goto(long.as_uri())
    expect(desktop.locator(".reveal.ready")).to_be_visible()
    slides = desktop.evaluate(INSPECT)
    assert re.findall(r"word\d+", " ".join(slide["text"] for slide in slides)) == words
    assert [slide for slide in slides if slide["faults"]] == []


def test_the_plan_shows_terms_then_questions_then_results(site, desktop):
    desktop.goto((site / "docs/teaching.html").as_uri())
    desktop.get_by_role("link", name="Slides for this plan").click()
    expect(desktop.locator(".reveal.ready")).to_be_visible()
    texts = [slide["text"] for slide in desktop.evaluate(INSPECT)]
    in_order = [
        "The word rank means",
        "What is in the notebook's list",
        "the notebook's list: []",
        "that are used for one BatchNorm mean",
        "What are the per-device batch and the global batch?",
        "Is the first gradient the mean of 4 samples",
        "my gradient is 15.5",
        "Write its DDP version",
        "What are they now?",
        "rise evenly",
    ]
    first_seen = [next(i for i, text in enumerate(texts) if words in text) for words in in_order]
    assert first_seen == sorted(set(first_seen))
    assert "to 85" in " ".join(desktop.locator("footer").all_text_contents())


def go_to_the_explorer(page):
    script = "Reveal.getSlides().findIndex(slide => slide.querySelector('.explorer'))"
    page.evaluate(f"Reveal.slide({(index := page.evaluate(script))})")
    return index


@pytest.mark.parametrize(
    ("key", "turn"),
    [("Space", 1), ("PageDown", 1), ("ArrowRight", 1), ("ArrowDown", 1), ("PageUp", -1)],
)
def test_a_clicker_turns_the_page_after_a_slider_was_touched(site, desktop, key, turn):
    slider = open_deck(site, desktop, LESSONS[1].stem).get_by_label("global batch", exact=True)
    index = go_to_the_explorer(desktop)
    slider.click()
    value = slider.input_value()
    desktop.keyboard.press(key)
    assert desktop.evaluate("Reveal.getIndices().h") == index + turn
    go_to_the_explorer(desktop)
    assert slider.input_value() == value


def test_the_speakers_window_drives_the_projector(site, desktop):
    slide = open_deck(site, desktop, LESSONS[1].stem)
    with desktop.expect_popup() as popup:
        desktop.keyboard.press("s")
    speaker = popup.value
    expect(speaker.locator(".speaker-controls-notes")).to_contain_text("spreads a batch evenly")
    index = go_to_the_explorer(desktop)
    theirs = speaker.frame_locator("#current-slide iframe").locator("section.present")
    slider = theirs.get_by_label("global batch", exact=True)
    expect(slider).to_be_visible()
    slider.press("Tab"), slider.press("ArrowUp")
    expect(slide.locator("img")).to_have_accessible_name(re.compile("^A batch of 11 on 4"))
    slide.get_by_label("devices", exact=True).click(position={"x": 1, "y": 10})
    expect(theirs.get_by_label("devices", exact=True)).to_have_value("0")
    slider.press("PageDown")
    desktop.wait_for_function(f"Reveal.getIndices().h == {index + 1}")
    speaker.close()


def test_a_second_build_draws_only_what_is_missing(site):
    def times():
        return {path: path.stat().st_mtime_ns for path in site.glob("_explorers/*/states.json")}

    before = times()
    next((folder := site / "_explorers" / LESSONS[0].stem).glob("*.webp")).unlink()
    build(site)
    assert [path.parent for path, time in times().items() if time != before[path]] == [folder]
