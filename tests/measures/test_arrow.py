"""BatchScorer, on the streams that users have."""

import tracemalloc

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import simsearch as ss
from tests.measures.reference import CASES, assert_close, cosine, fixed, random_operands, weights

X, Y = weights(2, 100, 8)
TABLE = pa.table({"n": np.arange(100), "a": fixed(X), "b": fixed(Y)}).replace_schema_metadata({"origin": "test"})
SCORER = ss.BatchScorer(ss.Cosine(), "a", "b")


def check(table):
    assert table.column_names == ["n", "a", "b", "score"]
    assert_close(table.sort_by("n")["score"].to_numpy(), cosine(X, Y))


def test_a_batch_gives_a_batch_and_a_table_a_table():
    for data in TABLE, TABLE.to_batches()[0]:
        result = SCORER(data)
        assert type(result) is type(data)
        assert result.drop_columns("score").equals(data, check_metadata=True)
        check(pa.table(result))
        assert SCORER(data.slice(0, 0)).schema == result.schema


def test_a_parquet_dataset_reader(tmp_path):
    for start in 0, 50:
        pq.write_table(TABLE.slice(start, 50), tmp_path / f"{start}.parquet", row_group_size=20)
    reader = SCORER(ds.dataset(tmp_path).scanner(batch_size=7).to_reader())
    assert isinstance(reader, pa.RecordBatchReader)
    check(reader.read_all())


@pytest.mark.parametrize("column_type", ["FLOAT[8]", "DOUBLE[]"])
def test_a_duckdb_result_and_back(column_type):
    with duckdb.connect() as source, duckdb.connect() as sink:
        source.register("t", TABLE)
        scored = SCORER(source.sql(f"select n, a::{column_type} a, b::{column_type} b from t"))
        sink.register("scored", scored)
        check(pa.table(sink.sql("select * from scored")))


def test_a_polars_frame_is_a_stream():
    check(SCORER(pl.from_arrow(TABLE)).read_all())


def test_a_stream_is_read_as_it_is_asked_for_and_in_constant_memory():
    made = []

    def batches():
        for number in range(200):
            made.append(number)
            yield pa.concat_batches(TABLE.to_batches() * 20)

    reader = SCORER(pa.RecordBatchReader.from_batches(TABLE.schema, batches()))
    assert reader.schema.field("score").type == pa.float32()
    assert made == []
    reader.read_next_batch()
    assert made == [0]
    held = [pa.total_allocated_bytes() for _batch in reader]
    assert len(held) == 199
    assert max(held) - min(held) < 20 * TABLE.nbytes


def peak_memory(measure, table):
    scorer = ss.BatchScorer(measure, *table.column_names)
    scorer(table.slice(0, 100))
    pool = pa.proxy_memory_pool(default := pa.default_memory_pool())
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        scorer(table)
        return tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)


@pytest.mark.parametrize("name", ["cosine", "triplet", "trilinear", "bilinear", "projection", "multi-head"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
def test_a_column_is_neither_copied_nor_widened(name, dtype):
    measure = CASES[name](128)
    table = pa.table(
        {str(n): fixed(np.tile(x, (400, 1))) for n, x in enumerate(random_operands(measure, 100, 128, dtype))}
    )
    assert peak_memory(measure, table) < 1e6 + 1.6e6 * pl.thread_pool_size() * bool(measure.multiplications)


def test_a_list_column_with_nulls_is_not_copied():
    column = pa.array([None if row % 50 == 0 else np.ones(1000, np.float32) for row in range(2000)])
    assert peak_memory(ss.Cosine(), pa.table({"a": column, "b": column})) < column.nbytes / 20


def test_vector_results_can_be_written_to_parquet(tmp_path):
    rows = pa.table({"a": [[1.0, 2.0], None, [3.0, float("nan")]]})
    pq.write_table(ss.BatchScorer(ss.MultiHead(np.eye(2), np.eye(2), 2), "a", "a")(rows), tmp_path / "f.parquet")
    assert pl.read_parquet(tmp_path / "f.parquet")["score"].to_list() == [[1, 4], None, None]


def test_the_label_may_be_named():
    table = pa.table({"a": [[1.0, 0.0]] * 2, "y": [True, False]})
    scorer = ss.BatchScorer(ss.CosineEmbeddingLoss(), "a", "a", label="y", output="loss")
    assert scorer(table)["loss"].to_pylist() == [0, 1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TABLE.drop_columns("b"), "no column 'b'; the columns are 'n', 'a'"),
        (TABLE.rename_columns(["score", "a", "b"]), "needs the name 'score'.*output="),
        (TABLE.rename_columns(["a", "a", "b"]), "2 columns are named 'a'"),
        (TABLE.rename_columns(["a", "n", "b"]), "column 'a' should hold vectors .* found int64"),
    ],
)
def test_a_wrong_schema_fails_before_any_batch_is_read(data, message):
    for form in data, data.to_reader():
        with pytest.raises(ss.SchemaError, match=message):
            SCORER(form)


def test_what_is_no_table_is_refused():
    for data in X, TABLE["a"], pl.Series([1]):
        with pytest.raises(ss.SchemaError, match="expected an Arrow batch, table or stream"):
            SCORER(data)
    with pytest.raises(ss.OptionError, match="column name"):
        ss.BatchScorer(ss.Cosine(), [1], [1])


def test_nulls_keep_their_places_in_a_long_result():
    a = np.ones((600_003, 1), np.float32)
    a[(missing := [0, 262_143, 262_144, 600_002])] = 0
    scores = pl.Series(ss.BatchScorer(ss.Cosine(), "a", "a")(pa.table({"a": fixed(a)}))["score"])
    assert scores.is_null().arg_true().to_list() == missing
