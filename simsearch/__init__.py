"""Similarity, search and pair labeling for embedding columns."""

import lazy_loader
import polars as pl

# The public names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


@pl.api.register_expr_namespace("sim")
class _DeferredNamespace:
    """Registers `.sim` without paying for NumPy, PyArrow and Numba at import."""

    def __new__(cls, expr: pl.Expr) -> object:
        from simsearch.expr.namespace import SimNamespace

        return SimNamespace(expr)
