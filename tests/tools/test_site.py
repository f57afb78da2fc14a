"""The site in a real browser, which may reach nothing but a server on loopback."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import urllib.request
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

import pacgibbs
from pacgibbs.experiments import grids, tables
from pacgibbs.experiments.study import Study
from tests.conftest import wait_until
from tools.notebooks import ROOT, all_notebooks
from tools.site.__main__ import build

pytestmark = pytest.mark.slow
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site") / "html"
    assert build(folder) == 0
    return folder


@pytest.fixture(scope="module")
def address(folder):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program and not os.environ.get("CI"):
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture(params=[1280, 390])
def page(request, browser, address):
    page, faults = browser.new_page(viewport={"width": request.param, "height": 800}), []

    def guard(route):
        if route.request.url.startswith(address):
            return route.continue_()
        faults.append(route.request.url)
        return route.abort()

    page.route("**/*", guard)
    page.on("pageerror", lambda error: faults.append(str(error)))
    yield page
    page.close()
    assert not faults


def test_no_link_is_dead_and_every_picture_has_alt_text(folder):
    pages = {path: path.read_text("utf-8") for path in folder.rglob("*.html")}
    for path, text in pages.items():
        for link, anchor in re.findall(r'(?:href|src)="(?!\w+:)([^"#?]*)[^"#]*#?([^"]*)"', text):
            target = (path.parent / unquote(link)).resolve() if link else path
            assert target.exists(), f"{path.name} links to {link}"
            assert not anchor or f'id="{unquote(anchor)}"' in pages[target], f"{link}#{anchor}"
        alts = [re.search(r'alt="([^"]*)"', tag) for tag in re.findall(r"<img [^>]*>", text)]
        assert all(alt and " " in alt[1] for alt in alts), path.name
    assert all(
        f"notebooks/{n.path.stem}.html" in pages[folder / "index.html"] for n in all_notebooks()
    )
    assert (
        "pacgibbs-bounds.html" in pages[folder / "notebooks" / "10_appendix_d_1_inverting_kl.html"]
    )
    assert 'id="pacgibbs.certify_annealed"' in pages[folder / "api.html"]


# Everything that is wrong with the open page, in words.
FAULTS = r"""() => {
    const article = document.querySelector("article"), faults = [];
    const all = (which) => [...article.querySelectorAll(which)].filter(e => e.checkVisibility());
    const blame = (why) => (each) => faults.push(`${why}: ${each.textContent.slice(0, 60)}`);
    if (document.documentElement.scrollWidth > innerWidth) faults.push("the page is too wide");
    all("mjx-merror, .math:not(:has(mjx-container))").forEach(blame("a formula is not drawn"));

    const prose = article.cloneNode(true);
    prose.querySelectorAll(".cell_input, .highlight-python, .doctest, code, .math, script, style")
        .forEach(each => each.remove());
    const raw = prose.textContent.match(/\|\s*-{3}|\*\*\S|\]\(|\\[a-z]{2,}|\$\S[^$\n]*\$|[«»].*/);
    if (raw && !location.href.match(/_modules|source/)) faults.push(`raw text: ${raw[0]}`);

    // The theme lets a frame reach a few pixels into the margin.
    const edge = article.getBoundingClientRect().right + 12;
    for (const each of all("table, pre, mjx-math, img")) {
        if (each.getBoundingClientRect().left + each.scrollWidth <= edge) continue;
        let box = each;
        while (box != article && !box.nextElementSibling?.matches(".scroll-hint"))
            box = box.parentElement;
        box.scrollLeft = 9;
        if (box == article || !box.scrollLeft) blame("cut off")(each);
        box.scrollLeft = 0;
    }
    all("img:not(.slider img)")
        .filter(each => !each.naturalWidth || each.closest("a")?.href != each.src)
        .forEach(each => faults.push(`a picture does not open: ${each.src}`));
    return faults;
}"""


def visit(page, address):
    page.goto(address)
    page.wait_for_selector("body[data-fitted]")


def unfold(page):
    page.evaluate("""() => new Promise(done => {
        document.querySelectorAll("article details").forEach(each => each.open = true);
        setTimeout(() => requestAnimationFrame(done));
    })""")


def test_every_page_can_be_read_whole_in_both_themes(page, address, folder):
    found, names = {}, [path.relative_to(folder).as_posix() for path in folder.rglob("*.html")]
    for name in (name for name in names if not name.startswith("_static")):
        visit(page, f"{address}/{name}")
        unfold(page)
        for theme in ("dark", "light"):
            page.emulate_media(color_scheme=theme)
            if faults := page.evaluate(FAULTS) + page.evaluate(FAINT):
                found[name, theme] = faults
    assert len(names) > 40 and not found


# Text in a table or an output whose brightness is close to that of what lies behind it.
FAINT = r"""() => {
    const parts = (colour) => colour.match(/[\d.]+/g).map(Number);
    const brightness = ([r, g, b]) => 0.3 * r + 0.59 * g + 0.11 * b;
    return [...document.querySelectorAll("article :is(td, th, .output pre)")].filter(each => {
        let behind = each;
        while (parts(getComputedStyle(behind).backgroundColor)[3] < 0.5)
            behind = behind.parentElement;
        const colours = [getComputedStyle(each).color, getComputedStyle(behind).backgroundColor];
        return Math.abs(brightness(parts(colours[0])) - brightness(parts(colours[1]))) < 90;
    }).slice(0, 1).map(each => `too faint: ${each.textContent.slice(0, 60)}`);
}"""


def test_the_check_of_a_page_notices_each_kind_of_fault(page, address):
    visit(page, f"{address}/notebooks/02_section_3_gibbs_bounds.html")
    page.evaluate("""() => document.querySelector("article").insertAdjacentHTML("beforeend", `
        <p>| a | b | |---|---|</p>
        <div style="overflow-x: auto"><table>
        <td style="min-width: 2000px; color: white">x</td></table></div>`)""")
    found = page.evaluate(FAULTS) + page.evaluate(FAINT)
    assert [each.partition(":")[0] for each in found] == ["raw text", "cut off", "too faint"]


def test_a_page_opens_with_its_figure_which_opens_at_full_size(page, address):
    visit(page, f"{address}/notebooks/04_section_4_2_empirical_risk.html")
    picture = page.locator("article img").first
    assert (
        picture.bounding_box()["y"] < 800 and not page.get_by_text("scheduler").first.is_visible()
    )
    claims = page.locator(".cell_output table", has_text="Verdict")
    assert claims.bounding_box()["y"] > page.locator(".cell_output img").bounding_box()["y"]
    picture.click()
    page.wait_for_url("**/*.png")
    assert page.evaluate("document.images[0].naturalWidth") == 1400


def test_a_notebook_can_be_downloaded_as_it_is(page, address):
    notebook = all_notebooks()[4].path
    visit(page, f"{address}/notebooks/{notebook.stem}.html")
    with page.expect_download() as download:
        page.get_by_text("Download the notebook").click()
    assert download.value.path().read_bytes() == notebook.read_bytes()


WITH_SLIDERS = [each.path for each in all_notebooks() if "slider(" in each.path.read_text("utf-8")]


def each_position_shows_another_picture(page):
    control, seen = page.locator(".slider input"), set()
    control.wait_for(timeout=90_000)
    control.press("Home")
    for _ in range(positions := int(control.get_attribute("max")) + 1):
        seen.add(
            (page.locator(".slider img:visible").screenshot(), page.inner_text(".slider output"))
        )
        control.press("ArrowRight")
    return [len(set(each)) for each in zip(*seen, strict=True)] == [positions] * 2


def test_each_slider_changes_its_picture(page, address):
    assert len(WITH_SLIDERS) == 2
    for path in WITH_SLIDERS:
        visit(page, f"{address}/notebooks/{path.stem}.html")
        assert each_position_shows_another_picture(page)


@pytest.mark.parametrize("width", [360, 375, 390])
def test_on_a_phone_each_link_to_a_figure_lands_on_it(browser, address, width):
    page = browser.new_page(viewport={"width": width, "height": 740})
    visit(page, f"{address}/index.html")
    links = page.eval_on_selector_all("article a[href*='#gallery']", "all => all.map(a => a.href)")
    assert len(set(links)) >= 4
    for link in set(links):
        page.goto("about:blank")
        visit(page, link)
        top = page.evaluate("document.querySelector(':target').getBoundingClientRect().top")
        assert -5 < top < 200, link
    page.close()


# The text that lies on the screen, and the kinds of thing that do.
ON_SCREEN = """() => {
    const shown = (box) => box.height && box.top >= 0 && box.top < innerHeight - 10;
    const article = document.querySelector("article");
    const texts = document.createTreeWalker(article, NodeFilter.SHOW_TEXT);
    const found = [], range = new Range();
    while (texts.nextNode()) {
        range.selectNode(texts.currentNode);
        if (shown(range.getBoundingClientRect())) found.push(texts.currentNode.data);
    }
    for (const [name, which] of [["<slider>", ".slider input"], ["<picture>", "article img"]])
        if ([...document.querySelectorAll(which)].some(e => shown(e.getBoundingClientRect())))
            found.push(name);
    return found.join(" ");
}"""
SETTLED = """() => new Promise(done => {
    const before = scrollY;
    requestAnimationFrame(() => requestAnimationFrame(() => done(scrollY == before)));
})"""


def what_it_names(label, target):
    if "#" not in target or label == "The two papers together":
        return r"\w"
    if statement := re.match(r"(\w{4,7})\w* (\d+)", label):
        return rf"{statement[1]}\w*\s+(\d+(,|\sand)\s)*{statement[2]}\b"
    if re.search("slider|plot|path", label):
        return "<slider>" if "slider" in label else "<picture>"
    return re.escape(max(re.findall(r"[\w-]+", label), key=len))


@pytest.mark.parametrize("width", [1280, 390])
@pytest.mark.parametrize("start", ["notebooks/00_start_here.html", "docs/teaching.html"])
def test_each_link_of_the_index_and_the_plan_shows_what_it_names(browser, address, start, width):
    context = browser.new_context(viewport={"width": width, "height": 800})
    page, missed = context.new_page(), []
    visit(page, f"{address}/{start}")
    table = "section:is([id*='statement'], [id*='those-of'], [id^='lecture']) table"
    links = page.locator(table).locator("a").all()
    for link in 3 * links:
        link.evaluate("link => link.target = '_blank'")  # which saves loading the index again
        with context.expect_page() as opening:
            link.click()
        (opened := opening.value).wait_for_selector("body[data-fitted]")
        opened.wait_for_function(SETTLED)
        wanted = what_it_names(label := link.inner_text(), opened.url)
        at_top = "#" in opened.url or not opened.evaluate("scrollY")
        if not (at_top and re.search(wanted, opened.evaluate(ON_SCREEN), re.I)):
            missed.append(label)
        opened.close()
    context.close()
    assert len(links) > 10 and not missed


def test_a_laptop_has_a_pages_contents_and_no_page_says_to_build_itself(browser, address, folder):
    for width in (1366, 1440, 1600):
        page = browser.new_page(viewport={"width": width, "height": 800})
        visit(page, f"{address}/docs/certificates.html")
        box = page.locator(".toc-tree").bounding_box()
        assert box["x"] + box["width"] <= width
        page.close()
    for name in ("index.html", "notebooks/00_start_here.html"):
        assert "make html" not in re.sub("<.*?>", "", (folder / name).read_text("utf-8"))


def test_a_search_for_hold_out_leads_with_the_certificates(page, address):
    page.goto(f"{address}/search.html?q=hold-out")
    page.get_by_text("Search finished").wait_for()
    found = page.eval_on_selector_all("#search-results li > a", "all => all.map(a => a.href)")
    assert "docs/certificates.html" in found[0] and not any("07_appendix" in each for each in found)


def test_the_explorer_keeps_alpha_and_beta_when_another_menu_changes(page, address):
    visit(page, f"{address}/explorer.html")
    page.select_option("#measure", "DistL2")
    page.select_option("#beta", "0.3")
    page.select_option("#alpha", index=1)
    for name, value in (("prior_ratio", "0.5"), ("measure", "risk"), ("measure", "SumFro")):
        page.select_option(f"#{name}", value)
    assert page.input_value("#beta") == "0.3" and page.evaluate("alpha.selectedIndex") == 1


def test_the_explorer_keeps_its_choices_in_its_address(page, address):
    def state():
        page.evaluate("new Promise(done => setTimeout(done))")
        return [page.input_value(f"#{name}") for name in choices], page.inner_text("#value-bound")

    visit(page, f"{address}/explorer.html")
    choices = {"dataset": "Fashion-MNIST", "measure": "DistL2", "prior_ratio": "0.5", "beta": "0.3"}
    for name, value in choices.items():
        page.select_option(f"#{name}", value)
    choices["alpha"] = page.select_option("#alpha", index=1)[0]
    page.fill("#delta", choices.setdefault("delta", "0.02"))
    chosen, shared = state(), page.url
    assert chosen[0] == list(choices.values())
    page.reload()
    assert state() == chosen
    visit(page, f"{address}/index.html")
    page.go_back()
    assert state() == chosen
    page.goto("about:blank")
    visit(page, shared)
    assert state() == chosen


def test_the_explorers_margin_is_whole_when_the_complexity_is_negative(page, address):
    visit(page, f"{address}/explorer.html")
    parts = page.evaluate("summary([{error: 0.1, m: 1000, complexity: -9, test: 0.1}], 0.05)")
    assert parts["margin"] == pytest.approx(pacgibbs.gibbs_bound(0.1, 0, 1000, 0.05) - 0.1)
    assert parts["complexity"] < 0


def test_the_home_pages_links_to_figures_and_code_lead_to_pages(folder):
    assert not re.findall(
        r'href="_downloads[^"]*\.(?:png|py)"', (folder / "index.html").read_text("utf-8")
    )


def test_each_entry_of_the_reference_links_to_its_source_and_the_manual(page, address):
    visit(page, f"{address}/api.html")
    entries = page.locator("article section > dl.py")
    assert entries.count() == len(pacgibbs.__all__)  # with a sweep's result, and without `measures`
    for entry in entries.all():
        assert entry.locator("> dt a[href*='_modules']").count() == 1, entry.inner_text()
        assert entry.locator("> dd a[href^='docs/']").count() == 1, entry.inner_text()
    assert not re.findall(r"(?<![\w)])_[a-z]+", page.inner_text("article"))


def test_a_search_finds_the_notebook_and_shows_no_tex(page, address):
    page.goto(f"{address}/search.html?q=kl+inverse")
    page.locator('#search-results a[href*="10_appendix_d_1"]').first.wait_for()
    page.goto(f"{address}/search.html?q=concentration")
    page.locator('#search-results li:has(a[href*="04_section"]) .context').first.wait_for()
    text = page.inner_text("#search-results")
    assert "α" in text and "\\" not in text


def test_the_explorers_numbers_are_those_of_its_menus(page, address):
    def shown():
        return page.input_value("#dataset"), page.inner_text("#value-bound")

    visit(page, f"{address}/explorer.html")
    bounds = dict([shown()])
    page.select_option("#dataset", "Fashion-MNIST")
    bounds |= [shown()]
    assert len(set(bounds.values())) == 2
    visit(page, f"{address}/index.html")
    page.go_back()
    page.wait_for_selector("body[data-fitted]")
    page.evaluate("new Promise(done => setTimeout(done))")
    assert shown() in bounds.items()

    page.press("#delta", "ArrowUp")
    assert page.input_value("#delta") == "0.06"
    for invalid in ("0", "2", ""):
        page.fill("#delta", invalid)
        assert shown()[1] == "–" and not page.locator("#chart .trace").count()
    page.fill("#delta", "0.05")
    assert shown() in bounds.items() and page.locator("#dataset").bounding_box()["height"] >= 44

    page.emulate_media(color_scheme="dark")
    page.wait_for_function("chart.layout.font.color == getComputedStyle(document.body).color")
    assert page.evaluate("chart.layout.xaxis.fixedrange && chart.layout.yaxis.fixedrange")


def test_the_explorer_gives_the_librarys_value(page, address):
    page.goto(f"{address}/explorer.html")
    choices = {"dataset": "Fashion-MNIST", "measure": "SumFro", "prior_ratio": "0.5", "beta": "0.9"}
    for name, value in (choices | {"alpha": "30000"}).items():
        page.select_option(f"#{name}", value)
    page.fill("#delta", "0.001")

    study = Study(records=ROOT / "paper_figures" / "records")
    chains = partial(
        grids.chains, study.scale, "released", measure="sum_fro", beta=0.9, prior_ratio=0.5
    )
    rows = tables.corollary_5(study.table(chains([4]) + chains(range(5), role="prior")), 0.5, 0.001)
    rows = rows[rows.dataset == "fashion-mnist"].dropna(subset="bound")
    shown = {
        n: float(page.inner_text(f"#value-{n}"))
        for n in ("bound", "test", "error", "margin", "complexity")
    }
    assert [shown["bound"], shown["test"]] == pytest.approx(
        [rows.bound.mean(), rows.test_error.mean()], abs=6e-5
    )
    assert shown["error"] + shown["margin"] + shown["complexity"] == pytest.approx(
        shown["bound"], abs=2e-4
    )
    assert page.locator("#chart .scatterlayer .trace").count() == 5


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The address of `make lab`'s server."""
    home = tmp_path_factory.mktemp("lab")
    recipe = subprocess.check_output(["make", "--dry-run", "lab"], cwd=ROOT, text=True)
    options = recipe.partition("-m jupyterlab")[2].replace("\\\n", "").partition("\n")[0].split()
    private = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--IdentityProvider.token=test"]
    private += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    private += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    folders = {f"JUPYTER_{name}_DIR": str(home) for name in ("RUNTIME", "CONFIG", "DATA")}
    trusting = [sys.executable, "-m", "tools.trust"]
    subprocess.run(trusting, cwd=ROOT, env=os.environ | folders, check=True)
    with (log := home / "log").open("w") as file:
        command = [sys.executable, "-m", "jupyterlab", *options, *private]
        server = subprocess.Popen(command, cwd=ROOT, env=os.environ | folders, stderr=file)
    try:
        wait_until(
            lambda: "is running at" in log.read_text() and "Use Control-C" in log.read_text()
        )
        base, port = re.search(r"http://127\.0\.0\.1:(\d+)", log.read_text()).group(0, 1)
        wait_until(lambda: listens(int(port)))  # Jupyter prints its address before it binds it
        yield base
    finally:
        server.terminate()  # so that it stops its kernels
        server.wait()


def test_under_make_lab_a_notebooks_links_to_the_docs_are_served(lab):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    served = direct.open(f"{lab}/api/contents/docs/running.md?token=test").read()
    assert b"Running the experiments" in served


def test_in_jupyterlab_no_answer_can_be_read_before_it_is_opened(lab, browser):
    page = browser.new_page(viewport={"width": 1280, "height": 5000})
    page.route(lambda url: not url.startswith(lab), lambda route: route.abort())
    page.goto(f"{lab}/lab/tree/notebooks/00_start_here.ipynb?token=test")
    folded = page.locator(".jp-InputPlaceholder", has_text="The answer is folded here")
    folded.nth(1).wait_for(timeout=90_000)
    assert "617,231" not in page.inner_text("body")
    folded.first.locator(".jp-Placeholder-content").click()
    page.get_by_text("617,231").wait_for()
    page.close()


def open_in_lab(lab, browser, place, height):
    page = browser.new_page(viewport={"width": 1280, "height": height})
    page.route(lambda url: not url.startswith(lab), lambda route: route.abort())
    page.goto(f"{lab}/lab/tree/notebooks/{place}?token=test&reset")
    return page


@pytest.mark.parametrize("path", WITH_SLIDERS, ids=lambda path: path.stem)
def test_in_jupyterlab_each_slider_changes_its_picture(lab, browser, path):
    """The notebook must be as git has it, or `make lab` does not trust it."""
    page = open_in_lab(lab, browser, path.name, 4000)
    assert each_position_shows_another_picture(page)
    page.close()


def test_in_jupyterlab_a_link_to_a_statement_lands_on_its_cell(lab, browser):
    page = open_in_lab(lab, browser, "00_start_here.ipynb", 6000)
    link = page.get_by_role("link", name="Theorem 17", exact=True)
    link.wait_for(timeout=90_000)
    link.click()
    active = page.locator(".jp-Notebook:visible .jp-Cell.jp-mod-active", has_text="Theorem 17 then")
    active.wait_for(timeout=60_000)
    page.close()


def test_in_jupyterlab_a_link_to_a_section_of_the_manual_lands_on_it(lab, browser):
    page = open_in_lab(lab, browser, "05_section_4_3_regularised_risks.ipynb", 700)
    link = page.get_by_role("link", name="a function of a hypothesis")
    page.locator(".jp-Notebook h1").wait_for(timeout=90_000)
    while not link.count():
        page.mouse.move(640, 400), page.mouse.wheel(0, 400), page.wait_for_timeout(200)
    link.click()
    heading = page.locator(".jp-MarkdownViewer h2", has_text="A measure")
    heading.wait_for()
    wait_until(lambda: 0 < heading.bounding_box()["y"] < 600)
    page.close()


def test_in_jupyterlab_saving_an_untouched_notebook_changes_nothing(lab, browser):
    (ROOT / "build").mkdir(exist_ok=True)
    original = all_notebooks()[0].path
    copy = Path(shutil.copy(original, ROOT / "build" / "untouched.ipynb"))
    written = copy.stat().st_mtime_ns
    page = open_in_lab(lab, browser, "../build/untouched.ipynb", 700)
    page.get_by_text("| Idle").wait_for(timeout=90_000)
    with page.expect_response(
        lambda reply: reply.request.method == "PUT" and "untouched" in reply.url
    ):
        page.locator("[data-command='docmanager:save']:visible").click()
    assert copy.stat().st_mtime_ns != written
    page.close()
    assert copy.read_text("utf-8") == original.read_text("utf-8")
