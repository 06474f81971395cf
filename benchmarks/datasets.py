"""Real vectors for the benchmarks, made once and kept in the user's cache folder."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("SIMSEARCH_BENCHMARK_CACHE", Path.home() / ".cache" / "simsearch-benchmarks"))
WORDNET = Path(os.environ.get("WORDNET_DIR", "/usr/share/wordnet"))
QUERY_ROWS = 5_000


def cached(name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
    path = CACHE / f"{name}.npy"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        aside = path.with_suffix(".part.npy")
        np.save(aside, make())
        aside.replace(path)
    return np.load(path)


def wordnet_glosses() -> list[str]:
    """Return the 117,659 definitions of Princeton's WordNet 3.0."""
    if not WORDNET.is_dir():
        raise SystemExit(f"{WORDNET} is missing: install Debian's wordnet-base, or set WORDNET_DIR")
    return [
        line.partition(" | ")[2].strip()
        for part in ("noun", "verb", "adj", "adv")
        for line in (WORDNET / f"data.{part}").read_text().splitlines()
        if not line.startswith(" ")
    ]


def wordnet() -> np.ndarray:
    """Return MiniLM vectors of the WordNet glosses, 117,659 x 384."""

    def make() -> np.ndarray:
        from examples.minilm import embed

        return embed(wordnet_glosses())

    return cached("wordnet-minilm", make)


def split(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a corpus and 5,000 queries that are not in it."""
    held_out = np.zeros(len(vectors), bool)
    held_out[np.random.default_rng(0).choice(len(vectors), QUERY_ROWS, replace=False)] = True
    return vectors[~held_out], vectors[held_out]


def million() -> np.ndarray:
    """Return 1,005,000 blends of WordNet vectors: a gloss, one of its 100 nearest, and 0.7 of a random one."""

    def make() -> np.ndarray:
        import simsearch as ss

        glosses, random = wordnet(), np.random.default_rng(0)
        nearest = ss.Index.build(glosses).search(glosses, k=101)["id"].to_numpy().reshape(-1, 101)
        blends = np.empty((1_000_000 + QUERY_ROWS, glosses.shape[1]), np.float32)
        for block in np.array_split(blends, 100):
            first, other = random.integers(len(glosses), size=(2, len(block)))
            related = nearest[first, random.integers(1, 101, len(block))]
            block[:] = glosses[first] + glosses[related] + 0.7 * glosses[other]
            block /= np.linalg.norm(block, axis=1, keepdims=True)
        return blends

    return cached("wordnet-blends", make)


def e5() -> np.ndarray:
    """Return intfloat/e5-small-v2 vectors of every fourth gloss. They lie in a narrow cone, unlike MiniLM's."""

    def make() -> np.ndarray:
        from sentence_transformers import SentenceTransformer

        texts = [f"passage: {gloss}" for gloss in wordnet_glosses()[::4]]
        return SentenceTransformer("intfloat/e5-small-v2").encode(texts, batch_size=64, normalize_embeddings=True)

    return cached("wordnet-e5", make)


def mpnet() -> np.ndarray:
    """Return all-mpnet-base-v2 vectors of every sixth gloss, 19,610 x 768."""

    def make() -> np.ndarray:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer("sentence-transformers/all-mpnet-base-v2").encode(wordnet_glosses()[::6])

    return cached("wordnet-mpnet", make)
