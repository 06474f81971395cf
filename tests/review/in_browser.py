"""The page in Chromium. These run only when named: `pytest tests/review/in_browser.py`, with the `browser` extra."""

import shutil

import polars as pl
import pytest

import simsearch as ss

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    assert shutil.which("chromium"), "install Chromium, so that `chromium` is on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture
def visit(browser):
    """Open a tab. None may throw an error, or ask for anything but the review's own addresses."""
    context, faults = browser.new_context(), []

    def open_tab(client):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith((client.address, "blob:")) or faults.append(request.url)
        )
        page.goto(client.address)
        page.wait_for_selector("#pair table")
        return page

    yield open_tab
    context.close()
    assert faults == []


def ids(page):
    return page.locator(".id").all_text_contents()


def saved():
    return ss.scan("answers.csv").collect().drop_nulls("label")


def test_a_round_that_ends_in_a_download(command, visit, expect, task, truth):
    client = command()
    page = visit(client)

    def answer_up_to(count):
        for number in range(int(page.text_content("#answered")), count):
            page.keyboard.press(truth(ids(page))[0])
            expect(page.locator("#answered")).to_have_text(str(number + 1))

    first = ids(page)
    page.get_by_role("button", name="Unsure").click()
    expect(page.locator("#count-unsure")).to_have_text("1")
    assert saved().select("id_a", "id_b", "label").rows() == [(*first, "unsure")]
    page.keyboard.press("z")
    expect(page.locator(".id")).to_have_text(first)
    page.keyboard.press("u")
    expect(page.locator("#answered")).to_have_text("1")
    answer_up_to(31)
    expect(page.locator("#advice")).to_contain_text("Your last 30 answers changed")

    page.keyboard.press("h")
    page.locator("#filters").get_by_role("button", name="Unsure").click()
    expect(page.locator("#answers li")).to_have_count(1)
    page.locator("#answers button").click()
    expect(page.locator(".id")).to_have_text(first)
    page.keyboard.press(truth(first)[0])
    expect(page.locator("#count-unsure")).to_have_text("0")

    page.get_by_role("button", name="Start the audit").click()
    expect(page.locator("#position")).to_have_text("Audit 1 of 20")
    answer_up_to(40)
    page.reload()
    expect(page.locator("#position")).to_have_text("Audit 10 of 20")
    answer_up_to(51)
    matcher = ss.Matcher(task.left, task.right, on=task.fields, id="id", relation="1:1").learn("answers.csv")
    expect(page.locator("#sentence")).to_contain_text(f"{int(1000 * matcher.report.precision_at_least) / 10:g}% of")
    with page.expect_download() as download:
        page.locator("#done").get_by_role("button", name="Download the matches").click()
    assert download.value.suggested_filename == "matches.csv"
    assert pl.read_csv(download.value.path())["id_a", "id_b"].equals(matcher.matches()["id_a", "id_b"])

    page.get_by_role("button", name="Finish").click()
    page.get_by_role("dialog").get_by_role("button", name="Finish").click()
    expect(page.locator("#farewell")).to_contain_text("51 answers are saved")
    assert client.process.wait(60) == 0


def test_a_second_tab_and_a_server_that_is_gone(command, visit, expect):
    client = command()
    one, other = visit(client), visit(client)
    one.keyboard.press("y")
    expect(other.locator("#answered")).to_have_text("1")
    assert ids(other) == ids(one)
    client.process.kill()
    client.process.wait()
    before = ids(one)
    one.keyboard.press("n")
    expect(one.get_by_role("alert")).to_contain_text("Your last answer was not saved")
    expect(other.get_by_role("alert")).to_contain_text("The review is not running")
    assert (ids(one), saved()["label"].to_list()) == (before, ["yes"])


def test_records_are_text_with_their_differences_marked(command, visit, expect):
    markup = '<img src="x"><b>bold</b>'
    fields = {
        "title": ("Acme kettle KT-17, brushed steel", "ACME Kettle KT17 (white)", ["brushed steel", "white"]),
        "born": ("2020-01-02", "2020-02-01", ["2020-01-02", "2020-02-01"]),
        "price": ("399.0", "399", []),
        "city": ("東京の電気", "大阪の電気", ["東京", "大阪"]),
        "name": ("שלום עולם", "שלום", ["עולם"]),
        "long": ("x" * 3000, None, []),
        markup: (markup, markup, []),
    }
    columns = {
        f"{name}_{side}": [text] for name, texts in fields.items() for side, text in zip("ab", texts, strict=False)
    }
    pl.DataFrame(columns | {"id_a": [markup], "id_b": ["2"], "score": [0.8125]}).write_parquet("pairs.parquet")
    page = visit(command("pairs.parquet --answers answers.csv"))
    assert page.locator("#pair mark").all_text_contents() == [word for *_, words in fields.values() for word in words]
    assert page.locator("#pair img, #pair b").count() == 0
    assert page.text_content("#pair").count(markup) == 4
    assert "8125" not in page.content()
    expect(page.locator(".missing")).to_have_count(1)
    assert page.get_by_text("שלום", exact=True).evaluate("cell => getComputedStyle(cell).direction") == "rtl"
    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    expect(page.get_by_role("button", name="Yes")).to_be_in_viewport()
    page.keyboard.press("y")
    expect(page.locator("#headline")).to_have_text("No pairs are left")
