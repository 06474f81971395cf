"""Types that JSON and CSV lack, in types that they have."""

from typing import Any

import polars as pl

from simsearch.tables.columns import column


def _json_ready(values: pl.Expr, dtype: Any) -> pl.Expr | None:
    """Return what to write in place of these values, or None if they can stay."""
    if isinstance(dtype, pl.BaseExtension):
        inner = _json_ready(stored := values.ext.storage(), dtype.ext_storage())
        return stored if inner is None else inner
    if isinstance(dtype, pl.List | pl.Array):
        inner = _json_ready(pl.element(), dtype.inner)
        return None if inner is None else values.cast(pl.List(dtype.inner)).list.eval(inner)
    if isinstance(dtype, pl.Map):
        inner = _json_ready(values.map.entries(), pl.List(pl.Struct({"key": dtype.key, "value": dtype.value})))
        return None if inner is None else inner.list.to_map()
    if isinstance(dtype, pl.Struct):
        fields = [_json_ready(pl.field(field.name), field.dtype) for field in dtype.fields]
        changed = [field for field in fields if field is not None]
        return values.struct.with_fields(changed) if changed else None
    return values.bin.encode("base64") if dtype == pl.Binary else None


def as_json_types(frame: pl.DataFrame) -> pl.DataFrame:
    """Unwrap extension types, and spell bytes in base64."""
    columns = [_json_ready(column(name), dtype) for name, dtype in frame.schema.items()]
    return frame.with_columns(values for values in columns if values is not None)


def as_flat_types(frame: pl.LazyFrame) -> pl.LazyFrame:
    """Spell vectors and other nested values as JSON, and durations as ISO 8601."""
    schema = frame.collect_schema()

    def as_json(name: str) -> pl.Expr:
        wrapped = pl.struct(column(name).alias("v")).struct.json_encode()
        return pl.when(column(name).is_not_null()).then(wrapped.str.slice(len('{"v":')).str.head(-1)).alias(name)

    return frame.with_columns(
        *(as_json(name) for name, dtype in schema.items() if dtype.is_nested()),
        *(column(name).dt.to_string() for name, dtype in schema.items() if dtype == pl.Duration),
    )
