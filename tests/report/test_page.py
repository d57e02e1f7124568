"""The pages, in Chromium."""

import gzip
import json
import math
import re
import shutil

import pytest
from helpers import SAMPLES, Trace, chakra, chakra_json, generated, loaded, paused_job, public_jobs

from chakra_tools import convert_job, load
from sample_traces.generator import Hardware, Job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def show(browser, tmp_path):
    """Runs a command that writes a page, and opens that. No page may fail or load anything."""
    trouble, pages = [], []

    def shown(*command, width=1200, theme="light", flag="-o"):
        chakra(*command, flag, tmp_path / "page.html")
        page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=theme)
        page.set_default_timeout(10_000)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: "page.html" in request.url or trouble.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        pages.append(page)
        return page

    yield shown
    for page in pages:
        page.close()
    assert trouble == []


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Three steps of 1,000 us. Rank 1 computes for 700 and rank 0 for 100; then 100 of transfer, and a deep sync."""
    folder, traces = tmp_path_factory.mktemp("pair"), []
    for rank, length in enumerate((100, 700)):
        trace = Trace(folder, rank)
        for step, at in enumerate((0, 1000, 2000), 1):
            trace.op(f"ProfilerStep#{step}", at, 1000).op("aten::mm", at, 9).launch("gemm", at + 1, at + 3, length)
            trace.collective("allreduce", at + 10, at + 3 + length, 800 - length, seq=step).wait(at + 20, seq=step)
            for depth in range(6):
                trace.op(f"my::level{depth}", at + 25 + depth, 790 - 2 * depth)
            trace.call("cudaStreamSynchronize", at + 31, 775)
        traces.append(trace)
    return loaded(*traces).prefix


def details(page):
    page.wait_for_selector("#details:visible")
    names, values = (page.locator(f"#details {tag}").all_text_contents() for tag in ("dt", "dd"))
    return {"name": page.inner_text("#details b")} | dict(zip(names, map(str.strip, values), strict=True))


def view(page):
    return [float(time) for time in page.get_attribute("#viewer", "data-view").split(",")]


def width(page):
    start, end = view(page)
    return end - start


def follow(page, link):
    page.evaluate("window.followed = new Promise(done => addEventListener('hashchange', done, {once: true})); 0")
    link.click()
    page.evaluate("followed.then(() => 0)")


def column(page, section, place):
    return page.locator(f"#{section} tbody tr:visible td:nth-child({place})").all_text_contents()


def test_a_collective_shows_its_parts_the_latecomer_and_its_twin(show, pair):
    page = show("report", pair)
    follow(page, page.locator("#collectives tbody tr"))
    facts = details(page)
    assert [facts[key] for key in ("where", "bytes", "waiting", "transfer", "last to arrive")] == [
        *("rank 0, stream 20", "1.0 kB", "600 µs", "100 µs", "rank 1")
    ]
    assert page.locator(".arrivals > span").all_text_contents() == ["rank 0: 600 µs", "rank 1: last"]
    assert "ranks 0-1" in facts["group"]
    follow(page, page.locator("#details a"))
    assert (details(page)["where"], details(page)["waiting"]) == ("rank 1, stream 20", "0 µs")
    bars = page.locator(".bars > div").first
    assert [bars.locator(f"[data-part={part}]").get_attribute("title") for part in ("waiting", "transfer")] == [
        *("waiting for ranks: 0.600 ms", "exposed transfer: 0.100 ms")
    ]


def test_search_finds_every_sync_however_deep_and_the_arrows_go_on_from_it(show, pair):
    page = show("report", pair)
    page.fill("#search", "streamsync")
    assert page.inner_text("#found").startswith("6 found")
    page.press("#search", "Enter")
    assert [details(page)[key] for key in ("name", "starts", "lasts")] == [
        "cudaStreamSynchronize",
        "0.031 ms",
        "775 µs",
    ]
    page.press("#viewer", "ArrowUp")
    assert details(page)["name"] == "my::level5"
    page.press("#viewer", "ArrowRight")
    assert (details(page)["name"], details(page)["starts"]) == ("my::level5", "1.030 ms")


def test_the_critical_path_is_walked_across_ranks_without_a_gap(show, sample):
    page = show("report", sample)
    count, ranks = page.locator("#legs li").count(), []
    for number in range(1, count + 1):
        page.press("#viewer", "]")
        assert details(page)["critical path"].startswith(f"leg {number} of {count};")
        ranks.append(details(page)["where"].split(", ")[1])
    assert (ranks[0], "stage 1" in ranks) == ("stage 0", True)
    total = page.evaluate("state.run.legs.reduce((sum, leg) => sum + leg.to - leg.from, 0)")
    assert total == pytest.approx(50_700, rel=0.01)


def test_every_link_selects_its_event(show, sample):
    page = show("report", sample)
    links = page.locator("#findings a, tbody a[href^='#event']").evaluate_all("all => all.map(a => a.hash.slice(7))")
    assert len(links) > 30 and page.evaluate("all => all.filter(one => eventAt(one) === null)", links) == []
    assert page.locator("#findings a").count() == page.locator("#findings li").count()
    follow(page, page.locator("#kernels tbody a").first)
    facts, (start, end) = details(page), view(page)
    rank = facts["where"].split(",")[0].removeprefix("rank ")
    events = json.loads(gzip.decompress((SAMPLES / "synthetic-gpu" / f"device.{rank}.json.gz").read_bytes()))
    longest = max(event["dur"] for event in events["traceEvents"] if event["name"] == "gemm_bf16")
    assert (facts["name"], float(facts["lasts"].split()[0])) == ("gemm_bf16", pytest.approx(longest, abs=0.11))
    assert start < float(facts["starts"].split()[0]) * 1000 < end < start + 4 * longest
    assert 0 <= page.locator("#axis").bounding_box()["y"] < 800


def test_the_wheel_scrolls_unless_a_key_is_held_and_zooms_by_the_gesture(show, pair):
    page = show("report", pair)
    page.locator("#rank-0 canvas").first.hover()
    whole, top = width(page), page.evaluate("scrollY")
    page.keyboard.down("Control")
    widths = []
    for delta in (-20, -200):
        before = page.get_attribute("#viewer", "data-view")
        page.mouse.wheel(0, delta)
        page.wait_for_selector(f'#viewer:not([data-view="{before}"])')
        widths.append(width(page))
    page.keyboard.up("Control")
    assert math.log(widths[1] / widths[0]) == pytest.approx(10 * math.log(widths[0] / whole), rel=0.02)
    page.mouse.wheel(0, 120)
    page.wait_for_function("top => scrollY > top", arg=top)
    assert width(page) == widths[1]


def test_keys_a_step_and_a_run_are_kept_in_the_address(show, pair):
    page = show("report", pair)
    page.select_option("#run", "replayed")
    page.select_option("#step", "2")
    assert view(page) == [990, 2010]
    for key in "wd":
        page.press("#viewer", key)
    assert view(page) == [1347, 1857]
    page.locator("#rank-1 canvas").nth(2).click(position={"x": 50, "y": 8})
    chosen = details(page)
    assert (chosen["name"], chosen["starts"], chosen["lasts"]) == ("gemm", "1.003 ms", "700 µs")
    page.wait_for_url("**event=1.*")
    page.reload()
    assert (view(page), details(page), page.input_value("#run")) == ([1347, 1857], chosen, "replayed")
    page.click("#rank-1 button")
    assert page.locator("#rank-1 canvas:visible").count() == 1
    assert page.locator("#side-by-side canvas").count() == 3


def test_the_bubble_is_drawn_as_large_as_it_is_said_to_be(show, sample):
    page = show("report", sample)
    assert page.inner_text("#rank-5 button") == "rank 5, stage 1"
    share = page.evaluate("""() => {
      const canvas = $("#rank-5 canvas"), pixels = canvas.getContext("2d").getImageData(0, 8, canvas.width, 1).data;
      const isBubble = (_, x) => `rgb(${pixels.slice(4 * x, 4 * x + 3).join(", ")})` === colour("bubble");
      return Array(canvas.width).fill().filter(isBubble).length / canvas.width;
    }""")
    bubble = page.locator(".bars > div").nth(5).locator("[data-part=bubble]").get_attribute("title")
    assert 0.1 < share == pytest.approx(float(bubble.split()[-2]) * 1000 / width(page), abs=0.02)


def test_the_heat_map_finds_the_odd_rank_among_1024(show, tmp_path):
    for rank in range(1024):
        trace = Trace(tmp_path / "t", rank, world=1024)
        for step, at in enumerate((0, 1000), 1):
            length = 600 if (rank, step) == (777, 2) else 400
            trace.op(f"ProfilerStep#{step}", at, 1000).launch("gemm", at + 1, at + 3, length)
        trace.write()
    convert_job(tmp_path / "t", tmp_path / "job")
    page = show("report", tmp_path / "job", width=700)
    assert "Rank 777 stands out most: its device work in step 2 takes 1.50 times" in page.inner_text("#heat")
    spot = page.evaluate("""() => {
      const canvas = $(".heat"), pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
      const red = [...Array(pixels.length / 4).keys()].filter(at => pixels[4 * at] > pixels[4 * at + 1] + 150);
      const middle = red[red.length >> 1];
      return {x: middle % canvas.width + 1, y: Math.floor(middle / canvas.width)};
    }""")
    page.locator(".heat").first.click(position=spot)
    page.wait_for_selector("#rank-777 button[aria-expanded=true]")
    assert (page.input_value("#step"), "12 of 1,024 ranks" in page.inner_text("#limits")) == ("2", True)


def test_a_page_past_its_budget_says_so_and_keeps_each_name(show, sample, tmp_path, monkeypatch):
    monkeypatch.setattr("chakra_tools.report.render.page_timeline._MOST_BYTES", 100_000)
    page = show("report", sample, "--ranks", "0-3")
    assert len(page.text_content("#data")) < 100_000
    assert all(words in page.inner_text("#limits") for words in ("4 of 8 ranks", "short events are left out"))
    page.fill("#search", "aten::item")  # only the last stage has it
    page.press("#search", "Enter")
    assert "stage 1" in details(page)["where"]
    assert "no rank 9" in chakra("report", sample, "--ranks", 9, "-o", tmp_path / "other.html", status=1)


def test_tables_sort_by_value_and_unfold(show, tmp_path):
    trace = Trace(tmp_path, world=1).op("step", 0, 90_000)
    for number in range(1, 13):
        trace.launch(f"k{number}", 10 * number, 1000 * number * (number - 1) // 2 + 200, 1000 * number)
    page = show("report", loaded(trace).prefix)
    assert column(page, "kernels", 1) == [f"k{number}" for number in range(12, 2, -1)]
    page.click("#kernels .unfold")
    for _ in "down", "up":
        page.click("#kernels th:last-child")
    assert column(page, "kernels", 4) == [f"{number}.000" for number in range(1, 13)]


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("folder", ["synthetic-gpu", "captured-gloo"])
def test_all_fits_700_pixels_in_both_themes(show, tmp_path, folder, theme):
    convert_job(SAMPLES / folder, tmp_path / "job")
    page = show("report", tmp_path / "job", width=700, theme=theme)
    for button in page.locator(".unfold").all():
        button.click()
    assert (
        page.evaluate("$$('html, .table, .rank button').filter(one => one.scrollWidth > one.clientWidth).length") == 0
    )

    def is_dark():
        return page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 60")

    assert is_dark() == (theme == "dark")
    page.click("#theme")
    assert is_dark() != (theme == "dark")


def test_names_stay_text_in_every_page(show, nasty, tmp_path):
    page = show("report", nasty)
    follow(page, page.locator("#kernels tbody a"))
    chakra("replay", nasty, "--gpu-speed", 2, "-o", tmp_path / "faster")
    gpu = json.loads(chakra("gpus", "h100-sxm")) | {"name": "</script><img src=x>"}
    (tmp_path / "gpu.json").write_text(json.dumps(gpu))
    diff = show("diff", nasty, tmp_path / "faster")
    sweep = show("sweep", nasty, "--traced-gpu", "t4", "--gpu", f"l4,{tmp_path / 'gpu.json'}")
    for one, place in ((page, "#details"), (page, "#kernels"), (diff, "#kernels"), (sweep, "#points")):
        assert ("</script><img src=x" in one.inner_text(place), one.locator("img").count()) == (True, 0)
    assert (column(diff, "kernels", 4), sweep.locator("circle").count()) == (["-0.450"], 2)


def test_a_plan_plots_each_layout_and_keeps_names_as_text(show, tmp_path):
    gpu = json.loads(chakra("gpus", "l4")) | {"name": "</script><img src=x>"}
    (tmp_path / "gpu.json").write_text(json.dumps(gpu))
    job = "gpt2", "--ranks=1", "--batch=128", "--sequence=1024", "--microbatch=1,2,128", "--recompute=none"
    page = show("plan", *job, "--gpu", tmp_path / "gpu.json", flag="--page")
    assert ("</script><img src=x" in page.inner_text("#layouts"), page.locator("img").count()) == (True, 0)
    assert page.locator("circle").count() == 3
    assert "microbatch 128 (does not fit)" in page.content()


def test_a_notebook_shows_results_in_colour_and_keeps_its_own_style(browser, sample):
    job = load(sample)
    page = browser.new_page()
    page.set_content("<section id=own>text</section>" + job.report()._repr_html_() + job.replay()._repr_html_())
    background = "element => getComputedStyle(element).backgroundColor"
    assert page.locator(".bars div > *").first.evaluate(background) == "rgb(110, 163, 240)"
    assert page.locator("#own").evaluate(background) == "rgba(0, 0, 0, 0)"
    assert page.locator("table").last.locator("th").all_inner_texts()[:2] == ["rank", "step"]
    page.close()


def test_a_syncs_row_selects_the_longest_and_names_the_kernel_that_it_waits_for(show, tmp_path):
    traces = [Trace(tmp_path / "t", rank) for rank in (0, 1)]
    for trace, long_kernel in zip(traces, (300, 600), strict=True):
        trace.op("ProfilerStep#1", 0, 2000 - trace.rank).op("aten::item", 0, 110).launch("short_one", 1, 3, 100)
        trace.call("cudaStreamSynchronize", 5, 100)
        trace.op("aten::item", 200, long_kernel + 10).launch("long_one", 201, 203, long_kernel)
        trace.call("cudaStreamSynchronize", 205, long_kernel)
    page = show("report", loaded(*traces).prefix)
    follow(page, page.locator("#syncs tbody tr"))
    facts = details(page)
    assert (facts["where"], facts["lasts"], facts["waits for"]) == ("rank 1, thread 1", "600 µs", "long_one")
    follow(page, page.locator("#details a"))
    assert details(page)["name"] == "long_one"


def test_search_stays_within_the_chosen_step_and_ignores_hyphens(show, pair):
    page = show("report", pair)
    page.fill("#search", "all-reduce")
    assert page.inner_text("#found").startswith("6 found")
    page.select_option("#step", "3")
    assert page.inner_text("#found").startswith("2 found")
    page.press("#search", "Enter")
    assert details(page)["starts"] == "2.103 ms"


def test_back_returns_to_the_table(show, pair):
    page = show("report", pair, width=700)
    link = page.locator("#kernels tbody a")
    link.scroll_into_view_if_needed()
    link.focus()
    before = page.evaluate("scrollY")
    for _ in range(2):  # the second time, the table's own address is already in the history
        page.keyboard.press("Enter")
        page.wait_for_url("**view=**")
        assert page.evaluate("scrollY") < before - 500
        page.go_back()
        page.wait_for_function("before => Math.abs(scrollY - before) < 2", arg=before)
        assert page.evaluate("document.activeElement.closest('section').id") == "kernels"


@pytest.fixture(scope="module")
def sixty_four(tmp_path_factory):
    """Three steps of 64 ranks, with and without a rank 37 whose GPU runs at half the speed."""
    program = Job(tensor=1, data=64, stages=(1,), microbatches=1, steps=3)
    return [generated(tmp_path_factory.mktemp("job"), program, Hardware(slow_rank=rank)) for rank in (None, 37)]


def test_a_slow_rank_among_64_leads_the_verdict_and_the_timeline(show, sixty_four):
    page = show("report", sixty_four[1])
    assert page.inner_text(".verdict").startswith("Rank 37 takes")
    assert page.locator(".rank button[aria-expanded=true]").all_text_contents() == ["rank 37"]
    follow(page, page.locator("#stragglers tbody tr").first)
    arrivals = page.locator(".arrivals > span").all_text_contents()
    assert (len(arrivals), arrivals[-1]) == (64, "rank 37: last")


def test_the_heat_map_and_every_button_are_reached_by_keyboard(show, sixty_four):
    page = show("report", sixty_four[1], width=700)
    page.evaluate("window.reached = new Set(); addEventListener('focusin', (event) => reached.add(event.target))")
    for _ in range(page.locator("a:visible, button:visible, select, input, summary, [tabindex='0']").count() + 20):
        page.keyboard.press("Tab")
    missed = "$$('button, canvas.heat').filter((one) => one.checkVisibility() && !reached.has(one)).length"
    assert page.evaluate(missed) == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 700

    page.locator("canvas.heat").first.focus()
    value = page.locator(".heat-value").first
    assert value.inner_text().startswith("rank 37, step")
    page.keyboard.press("ArrowRight")
    assert value.inner_text().startswith("rank 38, step")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    page.wait_for_function("document.activeElement.id === 'viewer'")


def test_the_legend_has_every_colour_of_the_timeline(show, pair):
    page = show("report", pair)
    in_legend = page.evaluate("$$('#timeline .legend i').map((box) => box.getAttribute('style'))")
    for name in page.evaluate("[...EVENT_COLOURS, ...STRIP_COLOURS, 'critical', 'pause']"):
        assert f"background:var(--{name})" in in_legend


def test_a_diff_names_the_slow_rank_and_separates_waiting_from_transfer(show, sixty_four):
    page = show("diff", *sixty_four)
    assert "the device work of rank 37 takes" in page.inner_text("#verdict")
    changes = {row["name"]: row["change_us"] for row in chakra_json("diff", *sixty_four)["breakdown"]}
    assert changes["waiting"] > 10 * abs(changes["exposed_comm"])
    assert page.locator("#waiting td[data-change=loss]").count() > 0
    loss = page.locator("td[data-change=loss]").first.evaluate("(cell) => getComputedStyle(cell).color")
    back = show("diff", *reversed(sixty_four))
    assert back.locator("td[data-change=gain]").first.evaluate("(cell) => getComputedStyle(cell).color") != loss


def test_a_sweep_plots_each_axis_and_says_what_is_fixed_and_what_coincides(show, sample, tmp_path):
    edited = json.loads(chakra("gpus", "h100-sxm")) | {"memory_gb": 96}
    (tmp_path / "mine.json").write_text(json.dumps(edited))
    gpus = f"h100-sxm,{tmp_path / 'mine.json'}"
    page = show(
        "sweep",
        sample,
        "--gpu",
        gpus,
        "--inter-node-bandwidth",
        "2,50",
        "--gpus-per-node",
        "4",
        "--traced-gpu",
        "a100-sxm-80gb",
    )
    assert page.locator("figcaption").all_text_contents() == ["Step time by GB/s between", "Step time by GPU"]
    assert "8 ranks, 4 GPUs a node" in page.inner_text("#fixed")
    assert "The lines of h100-sxm and h100-sxm (edited) coincide." in page.inner_text("#plots")


def test_a_sync_names_the_work_that_held_it_up_and_not_the_last_in_the_queue(show, tmp_path):
    trace = Trace(tmp_path / "t", world=1).op("ProfilerStep#1", 0, 1000)
    trace.op("aten::mm", 0, 9).launch("long_one", 1, 3, 600)
    trace.op("aten::item", 10, 600).launch("last_copy", 11, 603, 2).call("cudaStreamSynchronize", 15, 591)
    page = show("report", loaded(trace).prefix)
    follow(page, page.locator("#syncs tbody tr"))
    assert details(page)["waits for"] == "long_one"


def test_the_focus_is_never_under_the_details_on_a_narrow_page(show, sample):
    page = show("report", sample, width=700)
    page.set_viewport_size({"width": 700, "height": 500})
    page.locator("#leg-on").click()
    page.locator("#search").focus()
    is_covered = """() => {
        const focus = document.activeElement;
        const panel = document.querySelector("#details").getBoundingClientRect();
        return focus.closest("#tracks") ? focus.getBoundingClientRect().top + 10 > panel.top : null;
    }"""
    covered = []
    for _ in range(8):
        page.keyboard.press("Tab")
        covered.append(page.evaluate(is_covered))
    assert covered == [False] * 8


def test_a_pause_is_marked_on_its_rank_and_its_thread(show, tmp_path):
    """The second step begins at 1,200. Its sixth operator starts 601 later, and stops until its launch."""
    page = show("report", paused_job(tmp_path / "t").prefix)
    (pause,) = page.evaluate("state.run.pauses")
    assert (pause["rank"], pause["cause"]) == (0, "host pause")
    assert (pause["from"], pause["to"]) == pytest.approx((1800, 1800 + 50_080), abs=2)
    has_the_colour = """(canvas) => {
        const column = canvas.getContext("2d").getImageData(canvas.width * 0.6, 0, 1, canvas.height).data;
        return column.some((_, at) => `rgb(${column.slice(at, at + 3).join(", ")})` === colour("pause"));
    }"""
    canvases = page.locator("#rank-0 canvas").all()
    assert [canvas.evaluate(has_the_colour) for canvas in canvases] == [True, True, False]  # the last is the stream's


@pytest.mark.parametrize("name", public_jobs())
def test_a_public_job_s_findings_match_its_tables_and_its_critical_path(show, tmp_path, name):
    prefix = tmp_path / "job"
    assert convert_job(public_jobs()[name], prefix, jobs=1).ok
    report = load(prefix).report()
    page = show("report", prefix, width=700)
    assert page.evaluate("document.documentElement.scrollWidth <= 700")
    links = page.locator("a[href^='#event=']").evaluate_all("all => all.map(a => a.getAttribute('href').slice(7))")
    assert links and page.evaluate("all => all.filter(one => eventAt(one) === null)", links) == []

    # The timeline's path goes through the ranks of the table's.
    page = show("report", prefix, "--step", report.of_steps[0])
    leg_ranks = set(page.evaluate("state.run.legs.map(leg => laneOf[leg.event].rank)"))
    assert {share.place.rank for share in report.critical_path if share.share > 0.05 and share.place} <= leg_ranks

    tables = " ".join(page.locator("table, .bars").all_text_contents())
    is_on_a_leg = """(address) => runs.some(({ start, end, legs }) => {
        const event = eventAt(address);
        const inLane = legs.filter((leg) => laneOf[leg.event] === laneOf[event]);
        return inLane.some((leg) => leg.from <= end[event] && start[event] <= leg.to);
    })"""
    for finding in (finding for finding in report.findings if finding.topic != "profiler"):
        evidence = finding.text.partition(" would save")[0]
        assert [time for time in re.findall(r"([\d,]+\.\d+) ms", evidence) if time not in tables] == [], finding.text
        assert page.evaluate(is_on_a_leg, f"{finding.place.rank}.{finding.place.node}"), finding.text
        assert finding.saving_range_us[0] <= finding.saving_us <= finding.saving_range_us[1]
        if finding.topic == "kernel":
            assert finding.saving_range_us[1] <= max(finding.saving_us, report.kernels[0].time_us) + 0.001


def test_pauses_that_get_no_mark_are_counted(show, tmp_path, monkeypatch):
    monkeypatch.setattr("chakra_tools.report.render.page_timeline._MOST_PAUSES", 0)
    page = show("report", paused_job(tmp_path / "t").prefix)
    assert page.evaluate("state.run.pauses") == [] and "the 1 shortest have no mark" in page.inner_text("#limits")
