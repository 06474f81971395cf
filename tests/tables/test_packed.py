import base64

import numpy as np
import polars as pl
import pytest

import simsearch as ss
from simsearch.tables.write import write

VECTORS = np.array([[0.5, -2.0, 96.0], [0.0, 0.0, 0.0], [-0.125, 3.0, 1.0]], np.float32)
WORDS = {
    "float32": VECTORS.view("<u4"),
    "float16": VECTORS.astype("<f2").view("<u2"),
    "bfloat16": (VECTORS.view("<u4") >> 16).astype("<u2"),
}
FORMS = {
    "bytes": lambda words: pl.Series([row.tobytes() for row in words]),
    "base64": lambda words: pl.Series([base64.b64encode(row).decode() for row in words]),
    "bit patterns": pl.Series,
    "signed bit patterns": lambda words: pl.Series(words.view(words.dtype.str.replace("u", "i"))),
    "bit patterns from JSON": lambda words: pl.Series(words.tolist()),
    "a list of bytes": lambda words: pl.Series(words.view(np.uint8)),
    "a list of bytes as text": lambda words: pl.Series([str(row) for row in words.view(np.uint8).tolist()]),
}


def unpacked(cells, packed, **options):
    return cells.to_frame("v").select(pl.col("v").sim.parse(packed=packed, **options)).to_series()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("packed", WORDS)
def test_floats(packed, form):
    cells = FORMS[form](WORDS[packed])
    assert unpacked(pl.concat([cells.clear(1), cells]), packed).to_list() == [None, *VECTORS.tolist()]
    assert unpacked(cells[2:], packed, width=3, dtype=pl.Float64).to_numpy().tolist() == VECTORS[2:].tolist()


def test_bits_rank_as_hamming_distance_does():
    bits = np.random.default_rng(0).integers(0, 2, (50, 64))
    unsigned = np.packbits(bits, axis=1)
    signed = (unsigned.astype(int) - 128).astype(np.int8)
    digits = ["".join(map(str, row)) for row in bits]
    for cells in (unsigned, signed, unsigned.tolist(), signed.tolist(), list(map(bytes, unsigned)), digits):
        assert unpacked(pl.Series(cells), "bits").to_list() == (2 * bits - 1).tolist()
    table = unpacked(pl.Series(unsigned), "bits").to_frame()
    found = ss.join(table[:1], table, k=50)["row_right"].to_list()
    assert found == np.argsort((bits != bits[0]).sum(axis=1), kind="stable").tolist()


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("packed", ["offset", "bits", "float16", "bfloat16", "float32"])
def test_codes_that_lost_their_unsigned_type_are_refused_too(tmp_path, ending, packed):
    vectors = np.random.default_rng(0).normal(0, 0.1, (200, 256)).astype(np.float32)
    codes = {
        "offset": (300 * vectors + 128).clip(0, 255).astype(np.uint8),
        "bits": np.packbits(vectors > 0, axis=1),
        "float16": vectors.astype("<f2").view("<u2"),
        "bfloat16": vectors.view("<u4") >> 16,
        "float32": vectors.view("<u4"),
    }[packed]
    write([pl.DataFrame({"id": range(200), "emb": codes.tolist()})], path := tmp_path / f"codes.{ending}")
    for data in (path, ss.scan(path)):
        for measure in (None, ss.Projection(np.eye(codes.shape[1]) + 0.01)):
            with pytest.raises(ss.SchemaError, match="packed="):
                ss.dedupe(data, threshold=0.7, measure=measure)
    assert ss.dedupe(ss.scan(path, packed=packed), threshold=0.7)["duplicate_of"].count() == 0
    assert ss.dedupe(ss.scan(path, packed="plain"), threshold=0.7)["duplicate_of"].count() > 150


def test_an_undefined_row_does_not_hide_the_codes_around_it():
    codes = np.random.default_rng(0).integers(256, size=(50, 48)).astype(float)
    codes[3, 7] = np.nan
    with pytest.raises(ss.SchemaError, match="packed="):
        ss.Index.build(codes)


def test_counts_and_signed_integers_are_not_taken_for_codes():
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (99, 784)) * (rng.random((99, 784)) < 0.3)
    for numbers in (
        pixels,
        rng.poisson(3, (99, 64)),
        rng.integers(-128, 128, (99, 64)),
        np.arange(256).reshape(16, 16),
    ):
        assert len(ss.Index.build(numbers)) == len(numbers)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_search_by_cosine_refuses_unsigned_vectors(tmp_path, dtype):
    codes = np.random.default_rng(0).normal(128, 30, (100, 64)).clip(0, 255).astype(dtype)
    np.save(path := tmp_path / "codes.npy", codes)
    index = ss.Index.build(codes - 128.0)
    for search in (ss.Index.build, index.search, lambda data: ss.dedupe(data, threshold=0.9)):
        for data in (codes, path):
            with pytest.raises(ss.SchemaError, match=r"packed=.*bits, offset or plain"):
                search(data)
    assert ss.scan(path, packed="offset").collect()["vector"].to_list() == (codes - 128.0).tolist()
    assert ss.dedupe(ss.scan(path, packed="offset"), threshold=0.9)["duplicate_of"].count() == 0
    assert ss.dedupe(ss.scan(path, packed="plain"), threshold=0.9)["duplicate_of"].count() > 90
    assert len(ss.Index.build(codes, metric="dot")) == 100
    assert ss.Dot()(codes, codes).tolist() == (codes.astype(int) ** 2).sum(axis=1).tolist()


@pytest.mark.parametrize("form", ["bytes", "base64"])
def test_encoded_vectors_are_refused_until_packed_says_how(tmp_path, form):
    hashes = [f"{number:032x}" for number in range(3)]  # which are valid base64 too
    pl.DataFrame({"id": hashes, "emb": FORMS[form](WORDS["float32"])}).write_parquet(path := tmp_path / "a.parquet")
    for on in (None, "emb"):
        with pytest.raises(ss.SimsearchError, match="packed="):
            ss.pairs(path, on, k=1)
    assert ss.scan(path, packed="float32").collect().rows() == list(zip(hashes, VECTORS.tolist(), strict=True))


@pytest.mark.parametrize(
    ("cells", "packed", "message"),
    [
        ([bytes(4), bytes(6)], "float32", "no multiple of the 4 bytes"),
        (["AAAAAA==", "not base64!"], "float32", "neither base64"),
        ([[0, 255], [256, 0]], "offset", "from 0 to 255"),
        ([[0, 1], [-1, 0]], "offset", "from 0 to 255"),
        ([[-5, 1], [200, 0]], "bits", "from -128 to 127"),
        ([[1.0], [0.5]], "bits", "whole numbers"),
        ([[1, 2], [3, None]], "bits", "whole numbers"),
    ],
)
def test_a_cell_that_does_not_fit_names_its_row(cells, packed, message):
    with pytest.raises(ss.DataError, match=f"row 1.*{message}"):
        unpacked(pl.Series(cells), packed)


@pytest.mark.parametrize("cell", ["[0,91,0,12]", "[-0,5,1,25]", "[1,05,2,5]", "[1,5, 2,25]", "{0,7,0,33,0,1}"])
def test_decimal_commas_are_not_read_as_twice_the_numbers(cell):
    with pytest.raises(ss.DataError, match=r"row 1.*decimal commas"):
        unpacked(pl.Series(["[1,2]", cell]), None)


def test_whole_numbers_are_not_taken_for_decimal_commas():
    cells = ["[0,1,0,1]", "[0,12,0,0]", "{12,-7,0,93}", "[0, 91, 0, 12]", "[0,10]"]
    expected = [[0, 1, 0, 1], [0, 12, 0, 0], [12, -7, 0, 93], [0, 91, 0, 12], [0, 10]]
    assert unpacked(pl.Series(cells), None).to_list() == expected
