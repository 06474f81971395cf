import io
import queue
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest

import simsearch as ss
from simsearch.review import answer_file, server
from simsearch.tables.write import write
from tests.review.conftest import MATCHING, Client

IDS = ["id_a", "id_b"]


@pytest.fixture
def matcher(task):
    return ss.Matcher(task.left, task.right, on=task.fields, id="id", relation="1:1")


@pytest.fixture
def serving(monkeypatch):
    """Run a review on a thread, until the block ends."""
    printed = queue.Queue()
    monkeypatch.setattr(server, "print", lambda line, **_: line.startswith("Open") and printed.put(line), raising=False)

    @contextmanager
    def serve(function, *arguments, **options):
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(function, *arguments, **options)
            running.add_done_callback(lambda _: running.exception() and printed.put(None))
            client = Client((printed.get(timeout=120) or running.result()).split()[1])
            try:
                yield client
            finally:
                client.ask("POST", "finish")
            client.result = running.result()

    return serve


def saved(path="answers.csv"):
    return ss.scan(path).collect().drop_nulls("label")


def answer_some(client, truth, count):
    state = client.ask("GET", "state")
    for _ in range(count):
        state = client.answer(state["question"], truth(state["question"]["ids"]))
    return client.state()


def test_a_round_agrees_with_the_library(serving, task, matcher, truth):
    def fresh(answers):
        return ss.Matcher(task.left, task.right, on=task.fields, id="id", relation="1:1").learn(answers)

    with serving(matcher.review, answers="answers.csv", audit=20) as client:
        assert "score" not in str(client.state())
        state = answer_some(client, truth, 23)
        stages = [set(fresh(saved()[:count]).matches()[IDS].rows()) for count in (0, 10, 20)]
        assert state["changes"] == [len(stages[0] ^ stages[1]), len(stages[1] ^ stages[2])] != [0, 0]
        assert (state["matches"], state["settled"]) == (len(fresh(saved()).matches()), False)

        client.ask("POST", "stage", auditing="true")
        assert "verdict" not in answer_some(client, truth, 19)
        state = answer_some(client, truth, 1)
        bound = fresh("answers.csv").report.precision_at_least
        assert state["question"] is None
        assert f"at least {int(1000 * bound) / 10:g}% of" in state["verdict"]["sentence"]
        downloaded = pl.read_csv(io.BytesIO(client.send("GET", "download")[1]))
    assert matcher.report.precision_at_least == bound
    assert downloaded[IDS].equals(matcher.matches()[IDS])
    assert "title_b" in downloaded


def test_an_audit_after_more_teaching_counts_from_the_start(serving, matcher, truth):
    with serving(matcher.review, "answers.csv", audit=20) as client:
        client.ask("POST", "stage", auditing="true")
        answer_some(client, truth, 20)
        client.ask("POST", "stage", auditing="false")
        assert "verdict" not in answer_some(client, truth, 1)
        states = [client.ask("POST", "stage", auditing="true")]
        while states[-1]["question"]:
            states.append(answer_some(client, truth, 1))
    assert [state["total"] - state["waiting"] for state in states[:4]] == [0, 1, 2, 3]
    assert f"of {matcher.report.audited} matches drawn" in states[-1]["verdict"]["sentence"]


def test_the_matches_settle_once_answers_stop_changing_them(serving, task, matcher):
    matcher.learn(task.gold.with_columns(label=True))
    wrong = matcher.pairs().filter(~pl.col("label")).tail(50)[IDS].with_columns(label=pl.lit("no"))
    for count, is_settled in ((49, False), (50, True)):
        wrong.head(count).write_csv("answers.csv")
        with serving(matcher.review, "answers.csv") as client:
            assert client.state()["settled"] is is_settled


def test_a_kill_loses_nothing_and_ctrl_c_delivers(command, truth):
    client = command()
    answer_some(client, truth, 3)
    client.ask("POST", "stage", auditing="true")
    before = answer_some(client, truth, 4)
    client.process.kill()
    client.process.wait()

    client = command(f"{MATCHING} -o matches.parquet")
    assert client.state() | {"version": 0} == before | {"version": 0}
    client.process.send_signal(signal.SIGINT)
    assert client.process.wait(120) == 0
    assert len(pl.read_parquet("matches.parquet")) == before["matches"]


def test_answers_are_changed_undone_and_never_doubled(serving, matcher):
    with serving(matcher.review, "answers.csv") as client:
        first = client.state()["question"]
        with ThreadPoolExecutor(4) as tabs:
            [second] = {state["question"]["key"] for state in tabs.map(client.answer, [first] * 4, ["yes"] * 4)}
        client.answer({"key": second}, "unsure")
        client.answer(first, "no")
        assert saved()["label"].to_list() == ["no", "unsure"]
        assert [pair["ids"] for pair in client.ask("GET", "history", label="no")["pairs"]] == [first["ids"]]
        assert client.ask("POST", "undo")["restored"] == "yes"
        assert client.ask("POST", "undo")["question"]["key"] == second
        assert saved()["label"].to_list() == ["yes"]
        with pytest.raises(ss.OptionError, match="open in another review"):
            matcher.review("answers.csv")
    assert len(matcher.answers) == 1
    with serving(matcher.review, "answers.csv") as client:
        assert client.ask("POST", "undo")["question"]["ids"] == first["ids"]
    assert matcher.answers.is_empty()
    assert not list(Path().glob("*.bak"))


def test_a_failed_write_does_not_move_on(serving, matcher, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with serving(matcher.review, "answers.csv") as client:
        before = client.state()
        monkeypatch.setattr(answer_file, "write_sheet", full)
        status, content = client.send("POST", f"answer?key={before['question']['key']}&label=yes")
        assert (status, b"No space left" in content, client.state()) == (500, True, before)


def test_it_goes_on_from_a_sheet_that_someone_worked_on(serving, matcher):
    sheet = matcher.ask(3)[IDS].with_columns(Label=pl.Series(["TRUE", None, "?"]), note=pl.Series(["a", "b", None]))
    write([sheet], "ask.xlsx")
    book = openpyxl.load_workbook("ask.xlsx")
    book.create_sheet("Notes").append(["keep me"])
    book.save("ask.xlsx")
    original = Path("ask.xlsx").read_bytes()
    with serving(matcher.review, "ask.xlsx") as client:
        assert client.state()["counts"] == {"yes": 1, "no": 0, "unsure": 1}
        assert client.ask("GET", "history")["pairs"][0]["fields"][0]["values"][0]
        client.answer(client.state()["question"], "no")
        write([saved("ask.xlsx").with_columns(label=pl.lit("no"))], "ask.xlsx")  # while the page is open
        client.answer(client.state()["question"], "yes")
    assert saved("ask.xlsx")["label"].to_list() == ["no", "no", "no", "yes"]
    assert saved("ask.xlsx")["note"][0] == "a"
    assert original in [path.read_bytes() for path in Path().glob("ask.xlsx.*.bak")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id_a,id_b,label\n1,1000001,\n2,nobody,yes\n", r"answers\.csv: .*'nobody' at row 1"),
        ("id_a,id_b,label\n1,1000001,perhaps\n", r"answers\.csv: .*'perhaps' at row 0"),
        ("sku,price\n1,2\n", "no column 'id_a'"),
    ],
)
def test_a_wrong_file_is_refused_and_left_alone(matcher, text, message):
    Path("answers.csv").write_text(text)
    with pytest.raises(ss.SimsearchError, match=message):
        matcher.review("answers.csv")
    assert Path("answers.csv").read_text() == text


def test_only_its_own_page_gets_in(serving, matcher):
    with serving(matcher.review, "answers.csv") as client:
        answer = f"answer?key={client.state()['question']['key']}&label=yes"
        assert client.url.hostname == "127.0.0.1"
        for method, path in (("GET", ""), ("GET", "state"), ("GET", "download"), ("POST", answer)):
            assert client.send(method, f"/{path}")[0] == client.send(method, f"/wr%C3%B6ng/{path}")[0] == 403
            assert client.send(method, path, {"Host": "example.com"})[0] == 400
            for origin in ("null", "http://example.com", "http://127.0.0.1:1"):
                assert client.send(method, path, {"Origin": origin})[0] == 403
        assert client.send("GET", answer)[0] == 405
        assert client.send("POST", "answer?key=0&label=yes")[0] == client.send("POST", "answer")[0] == 400
        assert not Path("answers.csv").exists()
        assert client.send("POST", answer, {"Origin": f"http://{client.url.netloc}"})[0] == 200
        with pytest.raises(ss.OptionError, match="cannot listen"):
            matcher.review("other.csv", port=client.url.port)


def test_plain_pairs_come_as_a_fair_draw_for_calibrate(serving, task):
    columns = {"sku": range(40), "title": "=a\r\nb", "emb": [[0.5, 1.0]] * 40, "sku_right": 7, "title_right": None}
    pairs = pl.DataFrame(columns).with_columns(score=np.linspace(1, 0, 40), rank=1)
    for _sitting in range(2):
        with serving(ss.review_pairs, pairs, "answers.csv") as client:
            state = client.state()
            assert [field["name"] for field in state["question"]["fields"]] == ["sku", "title"]
            for _ in range(20):
                is_match = int(state["question"]["fields"][0]["values"][0]) < 10
                state = client.answer(state["question"], "yes" if is_match else "no")
    assert (state["question"], state["total"]) == (None, 40)
    assert client.result["sku"].cast(int).equals(ss.sample_pairs(pairs, 40)["sku"])
    expected = ss.calibrate(pairs.with_columns(label=pl.col("sku") < 10), holdout=0).match
    assert ss.calibrate("answers.csv", holdout=0).match == ss.calibrate(client.result, holdout=0).match == expected
    with pytest.raises(ss.SchemaError, match="name their fields with on="):
        ss.review_pairs(task.left, "other.csv")
