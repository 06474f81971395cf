import copy
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import simsearch as ss
from simsearch.index import updates
from tests.search.reference import ENGINES, brute_force, clustered, true_scores

SCHEMA = {"sku": pl.String, "emb": pl.List(pl.Float32), "shelf": pl.Int64}
SKUS = st.integers(0, 40).map(str)
ROWS = st.dictionaries(
    SKUS, st.tuples(st.none() | st.lists(st.integers(-2, 2), min_size=3, max_size=3), st.integers(0, 2)), max_size=25
)


def frame_of(rows):
    return pl.DataFrame([(sku, *row) for sku, row in rows.items()], SCHEMA, orient="row")


class IndexAgainstADictionary(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.index, self.rows = ss.Index.build(frame_of({}), id="sku", metric="dot"), {}

    @rule(rows=ROWS)
    def upsert(self, rows):
        self.index.upsert(frame_of(rows))
        self.rows = {sku: row for sku, row in self.rows.items() if sku not in rows} | rows

    @rule(rows=ROWS)
    def add(self, rows):
        if rows.keys() & self.rows.keys():
            with pytest.raises(ss.DataError, match="in the index already"):
                self.index.add(frame_of(rows))
        else:
            self.index.add(frame_of(rows))
            self.rows |= rows

    @rule(skus=st.lists(SKUS))
    def remove(self, skus):
        assert self.index.remove(skus) == len(self.rows.keys() & set(skus))
        self.rows = {sku: row for sku, row in self.rows.items() if sku not in skus}

    @rule(sku=SKUS)
    def fail(self, sku):
        with pytest.raises(ss.SchemaError, match="width"):
            self.index.upsert(frame_of({sku: ([1, 1, 1], 0), "wide": ([1, 1, 1, 1], 0)}))

    @rule(mmap=st.booleans())
    def save_and_load(self, mmap):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            self.index.save(folder)
            self.index = ss.Index.load(folder, mmap=mmap)

    @rule()
    def pickle(self):
        self.index = pickle.loads(pickle.dumps(self.index))

    @rule(engine=st.sampled_from(ENGINES), k=st.integers(1, 30), shelf=st.none() | st.integers(0, 2))
    def search(self, engine, k, shelf):
        queries, skus = [[1, 2, -1], [0, 1, 0]], list(self.rows)
        vectors = [vector if vector and shelf in (None, on) else [np.nan] * 3 for vector, on in self.rows.values()]
        expected = brute_force(true_scores(queries, np.reshape(vectors, (-1, 3)), "dot"), k)
        hits = self.index.search(queries, k, where=None if shelf is None else pl.col("shelf") == shelf, engine=engine)
        assert hits.drop("rank").rows() == [(query, skus[row], score) for query, row, score in expected]

    @invariant()
    def holds_the_same_rows(self):
        assert len(self.index) == len(self.rows)
        assert self.index.to_frame().rows() == [(sku, shelf, vector) for sku, (vector, shelf) in self.rows.items()]


TestIndexAgainstADictionary = IndexAgainstADictionary.TestCase
TestIndexAgainstADictionary.settings = settings(
    max_examples=40, stateful_step_count=25, deadline=None, derandomize=True
)


def test_row_numbers_refuse_upsert_and_are_never_reused():
    index = ss.Index.build([[1, 0], [0, 1]])
    with pytest.raises(ss.OptionError, match="use add"):
        index.upsert([[1, 1]])
    index.remove(1)
    index = copy.copy(index)
    index.add([[0, 1]])
    assert index.search([0, 1])["id"].to_list() == [2, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop("shelf"), "no column 'shelf'"),
        (lambda frame: frame.with_columns(extra=1), "no column 'extra'"),
        (lambda frame: frame.with_columns(shelf=1.5), "should fit Int64.*1.5 at row 0"),
        (lambda frame: frame.with_columns(shelf=pl.lit("1")), "should be Int64"),
        (lambda frame: pl.concat([frame, frame]), "again at row 1"),
    ],
)
def test_new_rows_that_do_not_fit_change_nothing(change, message):
    frame = frame_of({"a": ([1, 0, 0], 1)})
    index = ss.Index.build(frame, id="sku")
    with pytest.raises(ss.SimsearchError, match=message):
        index.upsert(change(frame))
    assert index.to_frame().rows() == [("a", 1, [1, 0, 0])]


def test_an_interrupted_update_leaves_no_mark(monkeypatch):
    index = ss.Index.build(frame_of({str(n): ([1, n, 0], 0) for n in range(20)}), id="sku")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(updates, "new_segment", interrupt)
        index.upsert(frame_of({"3": ([0, 0, 1], 0)}))
    index.remove("5")
    assert index.ids.to_list() == [str(n) for n in range(20) if n != 5]


def test_small_updates_copy_few_rows(monkeypatch):
    frame, written, new_segment = (
        pl.DataFrame({"sku": range(10_000), "emb": clustered(10_000, 4)}),
        [],
        updates.new_segment,
    )
    index = ss.Index.build(frame, id="sku")
    monkeypatch.setattr(updates, "new_segment", lambda *given: written.append(len(given[1])) or new_segment(*given))
    for row in range(300):
        index.upsert(frame[row])
    assert sum(written) < 300 * 12
    assert len(index.snapshot.segments) <= 7


def test_other_threads_see_whole_updates():
    matrix = clustered(600)

    def generation(number):
        return pl.DataFrame({"sku": range(600), "emb": matrix}).with_columns(generation=number)

    index = ss.Index.build(generation(0), id="sku")

    def write():
        for number in range(1, 60):
            index.upsert(generation(number)[:100])

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write) for _ in range(2)]
        while True:
            hits = index.search(matrix[0], k=1_000, columns="generation")
            assert sorted(hits["id"]) == list(range(600))
            assert hits.filter(pl.col("id") < 100)["generation"].n_unique() == 1
            if all(writer.done() for writer in writers):
                break
    assert [writer.result() for writer in writers] == [None, None]


@pytest.mark.parametrize("name", ["", "^a$", "*"])
@pytest.mark.parametrize("is_id", [False, True])
def test_odd_column_names_are_kept(name, is_id, tmp_path):
    frame = pl.DataFrame({"n": [1, 2], name: ["x", "y"], "emb": [[1, 0], [0, 1]]})
    index = ss.Index.build(frame[:1], id=name if is_id else "n")
    index.upsert(frame)
    index.save(tmp_path)
    index = ss.Index.load(tmp_path)
    assert index.to_frame().to_dict(as_series=False) == frame.to_dict(as_series=False)
    assert index.search([0, 1], k=1)["id"].item() == ("y" if is_id else 2)


def test_a_column_of_nulls_takes_the_first_type_it_is_given():
    frame = pl.DataFrame({"sku": range(10), "emb": clustered(10), "note": None})
    index = ss.Index.build(frame, id="sku")
    index.upsert(frame[:1].with_columns(note=pl.lit("new")))
    assert index.search(frame[5], where=pl.col("note") == "new", columns="note")["id", "note"].rows() == [(0, "new")]
    index.upsert(frame[1:5])
    assert index.to_frame()["note"].to_list() == [None] * 5 + ["new"] + [None] * 4
