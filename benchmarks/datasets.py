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
