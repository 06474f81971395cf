"""Exact search beside FAISS's `IndexFlatIP`, as installed and with its best BLAS kernel."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from benchmarks import datasets
from benchmarks.harness import Case, Contender, best_blas
from benchmarks.suite_recall import as_frame

REPLACE = "replace 1,000 rows, 100 times"  # enough to include the merges that updates put off
AVX2_ONLY = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+sse4.2,+avx,+avx2,+fma,+f16c"}
FAISS_AVX2 = {"OPENBLAS_CORETYPE": "Haswell", "FAISS_OPT_LEVEL": "avx2", "FAISS_SIMD_LEVEL": "AVX2"}


def unit(matrix):
    return np.ascontiguousarray(matrix / np.linalg.norm(matrix, axis=1, keepdims=True), np.float32)


def wordnet(rows=None, queries=None):
    corpus, held_out = datasets.split(datasets.wordnet())
    return corpus[:rows], held_out[:queries]


def spread_out():
    corpus, queries = wordnet()
    return corpus, queries[::25]


def million(queries):
    corpus, held_out = datasets.split(datasets.million())
    return corpus, held_out[:queries]


def of_width(width, rows, queries):
    """WordNet vectors through a random layer, for widths that the model does not have."""
    weight = np.random.default_rng(0).normal(size=(384, width)).astype(np.float32)
    return tuple(unit(np.tanh(matrix @ weight)) for matrix in wordnet(rows, queries))


def duplicated():
    corpus, queries = wordnet(1_000, 2_000)
    return corpus[np.random.default_rng(0).integers(1_000, size=100_000)], queries


def other_model(vectors):
    corpus, queries = datasets.split(vectors())
    return corpus, queries[:2_000]


def isotropic():
    matrix = unit(np.random.default_rng(0).normal(size=(102_000, 384)))
    return matrix[2_000:], matrix[:2_000]


def crowded(rows, share, noise):
    """WordNet rows, of which `share` are one gloss plus noise of that length, to be searched against themselves."""
    matrix, random = wordnet(rows)[0].copy(), np.random.default_rng(0)
    in_crowd = random.random(rows) < share
    matrix[in_crowd] = unit(matrix[0] + noise * unit(random.normal(size=matrix[in_crowd].shape)))
    return matrix, matrix


def passing(rows, share):
    return np.random.default_rng(0).random(rows) < share


def ours(data, k, share=None, engine="auto", string_ids=False, lazy=False, built=True, singly=False):
    import polars as pl

    import simsearch as ss

    corpus, queries = data()
    frame = pl.DataFrame({"emb": corpus, "passes": passing(len(corpus), share or 1)})
    frame = frame.with_columns(sku=pl.format("sku-{}", pl.int_range(pl.len())))
    if not built:
        return lambda: ss.Index.build(frame).search(queries, k)
    index = ss.Index.build(frame, id="sku" if string_ids else None)
    if singly:
        return lambda: pl.concat([index.search(query[None], k) for query in queries])
    if lazy:
        nearest = pl.LazyFrame({"emb": queries}).select(pl.col("emb").sim.nearest(index, k))
        return lambda: nearest.collect().explode("emb").unnest("emb")
    where = None if share is None else pl.col("passes")
    return lambda: index.search(queries, k, where=where, engine=engine)


def flat(data, k, share=None, built=True, singly=False):
    import faiss

    corpus, queries = data()
    index = faiss.IndexFlatIP(corpus.shape[1])
    if not built:
        return lambda: index.reset() or index.add(corpus) or index.search(queries, k)[0]
    index.add(corpus)
    if singly:
        return lambda: np.concatenate([index.search(query[None], k)[0] for query in queries])
    if share is None:
        return lambda: index.search(queries, k)[0]
    bitmap = np.packbits(passing(len(corpus), share), bitorder="little")
    selector = faiss.IDSelectorBitmap(bitmap)
    return lambda: index.search(queries, k, params=faiss.SearchParameters(sel=selector))[0]


def flat_to_frame(data, k):
    import faiss

    corpus, queries = data()
    index = faiss.IndexFlatIP(corpus.shape[1])
    index.add(corpus)
    return lambda: as_frame(*index.search(queries, k))


def changed_rows(count):
    random = np.random.default_rng(0)
    while True:
        yield random.choice(count, 1_000, replace=False)


def our_upkeep(work):
    import polars as pl

    import simsearch as ss

    corpus = wordnet()[0]
    frame = pl.DataFrame({"id": np.arange(len(corpus)), "emb": corpus})
    index, path = ss.Index.build(frame, id="id"), datasets.CACHE / "upkeep.index"
    index.save(path)
    changes = changed_rows(len(corpus))
    return {
        "build": lambda: ss.Index.build(frame, id="id"),
        "save": lambda: shutil.rmtree(path) or index.save(path) or index,  # or it would have nothing to write
        "load": lambda: ss.Index.load(path),
        REPLACE: lambda: [index.upsert(frame[rows]) for rows in islice(changes, 100)] and index,
    }[work]


def faiss_upkeep(work):
    import faiss

    corpus = wordnet()[0]
    ids, path = np.arange(len(corpus)), str(datasets.CACHE / "upkeep.faiss")

    def build():
        index = faiss.IndexIDMap(faiss.IndexFlatIP(corpus.shape[1]))
        index.add_with_ids(corpus, ids)
        return index

    def replace():
        for rows in islice(changes, 100):
            index.remove_ids(rows)
            index.add_with_ids(corpus[rows], rows)
        return index

    index, changes = build(), changed_rows(len(corpus))
    faiss.write_index(index, path)
    return {
        "build": build,
        "save": lambda: faiss.write_index(index, path) or index,
        "load": lambda: faiss.read_index(path),
        REPLACE: replace,
    }[work]


def same_scores(first, other):
    """Compare scores rank by rank, which ties cannot upset."""
    np.testing.assert_allclose(other, first, atol=2e-6)
    return "agrees"


def case(
    work: str, data: Callable, k: int = 10, *, share=None, more=(), peers=None, env=None, framed=False, **options
) -> Case:
    def scores(frame):
        return frame["score"].to_numpy()

    def found(matrix):
        return matrix[matrix > -2]  # FAISS pads with the lowest float

    manner = {name: options[name] for name in ("built", "singly") if name in options}
    contenders = [Contender("simsearch", partial(ours, data, k, share, **options), scores, ours=True, env=env or {})]
    for name, engine, settings in more:
        contenders.append(Contender(name, partial(ours, data, k, share, engine), scores, ours=True, env=settings))
    for name, settings in peers or [("IndexFlatIP, best BLAS", best_blas())]:
        contenders.append(Contender(name, partial(flat, data, k, share, **manner), found, env=settings))
    if framed:
        prepare = partial(flat_to_frame, data, k)
        contenders.append(Contender("IndexFlatIP, returning our frame", prepare, scores, rival=False, env=best_blas()))
    return Case(work, contenders, same_scores)


def upkeep_case(work: str) -> Case:
    def our_scores(index):
        return index.search(wordnet(queries=1)[1])["score"].to_numpy()

    def their_scores(index):
        return index.search(wordnet(queries=1)[1], 10)[0][0]

    contenders = [
        Contender("simsearch", partial(our_upkeep, work), our_scores, ours=True),
        Contender("IndexFlatIP with IndexIDMap", partial(faiss_upkeep, work), their_scores),
    ]
    return Case(f"{work}, WordNet", contenders, same_scores)


def cases() -> Iterator[Case]:
    both = [("IndexFlatIP, best BLAS", best_blas()), ("IndexFlatIP, as installed", {})]
    through_faiss = [('simsearch, engine="faiss", best BLAS', "faiss", best_blas())]
    yield case("top-10, 5,000 queries, WordNet", wordnet, more=through_faiss, peers=both)
    yield case("top-10, one query, WordNet", partial(wordnet, queries=1), more=through_faiss)
    yield case("top-10, 200 queries one by one, WordNet", spread_out, singly=True)
    for count in 100, 5_000:
        yield case(f"build and top-10, {count:,} queries, WordNet", partial(wordnet, queries=count), built=False)
    for share in (0.5, 0.01, 0.0001):
        yield case(f"filter passing {share * 100:g}%, 500 queries, WordNet", partial(wordnet, queries=500), share=share)
        yield case(f"filter passing {share * 100:g}%, 50 queries, a million", partial(million, 50), share=share)
    yield case("filter passing 1%, one query, WordNet", partial(wordnet, queries=1), share=0.01)

    for k in (1, 100, 1_000):
        yield case(f"top-{k:,}, 2,000 queries, WordNet", partial(wordnet, queries=2_000), k)
    yield case("top-10, 1,000 queries, a million", partial(million, 1_000))
    yield case("top-10, 1,000 queries, 1,000 rows", partial(wordnet, 1_000, 1_000))
    yield case("top-1,000, 1,000 queries, 10,000 rows", partial(wordnet, 10_000, 1_000), 1_000)
    yield case("top-10, one query, 10,000 rows", partial(wordnet, 10_000, 1), framed=True)
    yield case("top-10, one query, 1,000 rows", partial(wordnet, 1_000, 1), framed=True)
    yield case("lazy nearest, 2,000 queries, WordNet", partial(wordnet, queries=2_000), lazy=True)
    yield case("string ids, 2,000 queries, WordNet", partial(wordnet, queries=2_000), string_ids=True)
    yield case("100 copies of each row, 2,000 queries", duplicated)
    for rows, share in (20_000, 1), (40_000, 1), (20_000, 0.5):
        for noise in 0, 1e-6, 1e-3, 0.03:
            work = f"{rows:,} rows against themselves, {share:.0%} copies with noise {noise:g}"
            yield case(work, partial(crowded, rows, share, noise), built=False)
    yield case("e5-small-v2, 2,000 queries", partial(other_model, datasets.e5))
    yield case("all-mpnet-base-v2, 14,610 rows, 2,000 queries", partial(other_model, datasets.mpnet))
    yield case("isotropic, 100,000 rows, 2,000 queries", isotropic)
    for width, rows in ((3, 100_000), (100, 100_000), (768, 50_000), (3_072, 20_000)):
        yield case(f"width {width:,}, {rows:,} rows, 2,000 queries", partial(of_width, width, rows, 2_000))
    avx2 = [("IndexFlatIP, AVX2", FAISS_AVX2)]
    yield case("AVX2 only, 2,000 queries, WordNet", partial(wordnet, queries=2_000), env=AVX2_ONLY, peers=avx2)
    yield from map(upkeep_case, ("build", "save", "load", REPLACE))
