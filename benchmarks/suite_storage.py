"""Opening, saving, and an index that is larger than the memory it may use.

The indexes are made on first use and kept in the cache folder. With its input, that of five million rows takes 16 GB.
"""

import os
import resource
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from multiprocessing import get_context

import numpy as np
import polars as pl

import simsearch as ss
from benchmarks import datasets
from benchmarks.harness import Case, Contender, status_bytes
from benchmarks.suite_scaling import blends, stored

MILLION, LARGE, CAP = 1_000_000, 5_000_000, 2_000_000_000
QUERIES = 1_000
# Arrow's own pool reserves 1 GB of addresses at the start, which the cap would count though nothing is stored there.
SYSTEM_POOL = {"ARROW_DEFAULT_MEMORY_POOL": "system"}


def queries():
    return blends(datasets.wordnet(), QUERIES, seed=1)


def folder_of(rows, recall):
    return datasets.CACHE / f"blends-{rows}-{recall}.index"


def build(rows, recall, out):
    return ss.Index.build(stored("blends", rows, 2), id="id", recall=recall, out=out, memory=CAP)


def saved(rows, recall):
    if not (folder := folder_of(rows, recall)).exists():
        build(rows, recall, folder)
    return folder


def faiss_file(folder):
    """An index's own vectors are a FAISS index, so the peer opens the very same file."""
    return str(next(folder.glob("*.faiss")))


def sizes(folder):
    return {path.name: path.stat().st_size for path in folder.iterdir()}


def load_kernels():
    """Run each kind of call once on a small index, so that no timing includes loading its code."""
    folder, vectors = datasets.CACHE / "small.index", datasets.wordnet()[:30_000]
    for recall in (1.0, 0.95):
        ss.Index.build(pl.DataFrame({"emb": vectors}), recall=recall, out=folder).search(vectors[:100])
        ss.Index.load(folder, mmap=True).search(vectors[0])
    shutil.rmtree(folder)


def cap_memory():
    """Limit the process's own memory. The page cache is the system's, and the cold cases show what it is worth."""
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))


def drop_from_page_cache(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def opening(recall, *, search):
    folder, query = saved(MILLION, recall), queries()[0]
    return lambda: ss.Index.load(folder, mmap=True).search(query) if search else ss.Index.load(folder, mmap=True)


def faiss_opening():
    import faiss

    path, query = faiss_file(saved(MILLION, 1.0)), queries()[:1]
    return lambda: faiss.read_index(path, faiss.IO_FLAG_MMAP_IFC).search(query, 10)


def changes():
    glosses, random = datasets.wordnet(), np.random.default_rng(0)
    return (
        (random.choice(MILLION, MILLION // 100, replace=False), blends(glosses, MILLION // 100, n)) for n in count()
    )


def upsert_and_save(recall):
    load_kernels()
    folder = datasets.CACHE / "changed.index"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(saved(MILLION, recall), folder, copy_function=os.link)  # a save never writes into a data file
    index, before, (ids, vectors) = ss.Index.load(folder, mmap=True), sizes(folder), next(changes())

    def call():
        index.upsert(pl.DataFrame({"id": ids, "emb": vectors}))
        index.save(folder)
        return sum(size for name, size in sizes(folder).items() if before.get(name) != size) / sum(before.values())

    return call


def faiss_upsert_and_save():
    import faiss

    index, path = faiss.IndexIDMap(faiss.IndexFlatIP(384)), datasets.CACHE / "changed.faiss"
    index.add_with_ids(faiss.read_index(faiss_file(saved(MILLION, 1.0))).reconstruct_n(), np.arange(MILLION))
    ids, vectors = next(changes())

    def call():
        index.remove_ids(ids)
        index.add_with_ids(vectors, ids)
        faiss.write_index(index, str(path))
        with path.open("rb") as file:
            os.fsync(file.fileno())  # as our save does
        return path

    return call


def building(rows, recall):
    # Another process makes the input, since the memory that this leaves reserved would count against the cap.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        process.submit(stored, "blends", rows, 2).result()
    load_kernels()
    cap_memory()
    return partial(build, rows, recall, folder_of(rows, recall))


def serving(rows, *, cold, batch=False):
    folder, vectors = saved(rows, 0.95), queries()
    load_kernels()
    cap_memory()
    if cold:
        drop_from_page_cache(folder)
    index = ss.Index.load(folder, mmap=True)
    index.search(-vectors[0])  # reads and checks the codes

    def call():
        for query in [vectors] if batch else vectors:
            index.search(query)
        return index

    return call


def first_answer(rows):
    folder, query = saved(rows, 0.95), queries()[0]
    load_kernels()
    cap_memory()
    drop_from_page_cache(folder)
    return lambda: ss.Index.load(folder, mmap=True).search(query)


def measuring(rows):
    index, vectors = ss.Index.load(saved(rows, 0.95), mmap=True), queries()
    cap_memory()
    return lambda: index.measure_recall(vectors)


def footprint(index):
    share, heap = index.nbytes / (4 * len(index) * index.width), status_bytes("RssAnon")
    return f"holds {share:.1%} of its vectors' size; the process's own memory is {heap / 1e6:.0f} MB"


def peak_memory(_index):
    return f"the process peaked at {status_bytes('VmHWM') / 1e6:,.0f} MB, mapped pages included"


def ours(name, prepare, answer=lambda result: None, once=False):
    return Contender(name, prepare, answer, ours=True, once=once, env=SYSTEM_POOL)


def written_by_faiss(path):
    path.unlink()
    return "writes 100%"


def cases():
    def case(work, *contenders):
        return Case(work, list(contenders), lambda _first, remark: remark)

    kinds = {"exact": 1.0, "recall 0.95": 0.95}
    yield case(
        "open a million rows, mapped",
        *(ours(name, partial(opening, recall, search=False)) for name, recall in kinds.items()),
    )
    yield case(
        "open a million rows and answer one query",
        *(ours(name, partial(opening, recall, search=True)) for name, recall in kinds.items()),
        Contender("IndexFlatIP, mapped, which checks nothing", faiss_opening, lambda result: None),
    )
    yield case(
        "upsert 1% of a million rows and save",
        *(ours(name, partial(upsert_and_save, recall), "writes {:.2%}".format, True) for name, recall in kinds.items()),
        Contender("IndexFlatIP with IndexIDMap", faiss_upsert_and_save, written_by_faiss, once=True),
    )
    for rows in (MILLION, LARGE):
        size = f"{rows:,} rows under a 2 GB cap"
        for name, recall in kinds.items():
            yield case(
                f"build from Parquet, {name}, {size}", ours(name, partial(building, rows, recall), peak_memory, True)
            )
        yield case(
            f"open and answer one query, cold, {size}", ours("recall 0.95", partial(first_answer, rows), once=True)
        )
        yield case(
            f"{QUERIES:,} queries at recall 0.95, {size}",
            ours("one at a time, cold", partial(serving, rows, cold=True), footprint, once=True),
            ours("as a batch, cold", partial(serving, rows, cold=True, batch=True), footprint, once=True),
            ours("one at a time, cached", partial(serving, rows, cold=False), footprint),
            ours("as a batch, cached", partial(serving, rows, cold=False, batch=True), footprint),
        )
        yield case(f"measure the recall, {size}", ours("recall 0.95", partial(measuring, rows), "{:.3f}".format, True))
