"""A matcher's options, checked, and filled in from a saved model."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import polars as pl

from simsearch.errors import Option, OptionError
from simsearch.labeling.matching.model_file import Saved, Settings
from simsearch.tables.blocks import column_list
from simsearch.tables.source import Source

Features: TypeAlias = Mapping[str, pl.Expr] | Sequence[pl.Expr] | pl.Expr | None


def _for_each_table(option: str, given: tuple[Any, Any, Any], tables: int, saved: list[Any] | None) -> list[Any]:
    both, left, right = given
    if tables == 1 and (left is not None or right is not None):
        raise OptionError(f"left_{option} and right_{option} need two tables; for one, use {option}")
    if both is not None and left is not None and right is not None:
        raise OptionError(f"{option} has no effect beside both left_{option} and right_{option}")
    defaults = [both, both] if both is not None or saved is None else [saved[0], saved[-1]]
    return [default if own is None else own for own, default in zip((left, right), defaults, strict=True)][:tables]


def choose_settings(
    sources: list[Source], columns: Mapping[str, tuple[Any, Any, Any]], relation: str | None, saved: Saved | None
) -> Settings:
    """`columns` holds `on`, `id` and `by`, each as given for both tables, for the left one and for the right one."""
    on, ids, by = (
        _for_each_table(option, columns[option], len(sources), saved and getattr(saved.settings, option))
        for option in ("on", "id", "by")
    )
    if any(names is None for names in on):
        listed = ", ".join(map(repr, sources[0].stored))
        raise OptionError(
            "name the fields to compare with ",
            Option("on="),
            ", or ",
            Option("left_on="),
            " and ",
            Option("right_on="),
            f"; the columns are {listed}",
        )
    on, by = [column_list("on", names) for names in on], [column_list("by", names) for names in by]
    for option, names in (("on", on), ("by", by)):
        if len(names[0]) != len(names[-1]):
            raise OptionError(f"both sides need as many `{option}` columns; found {names[0]} and {names[-1]}")
    if not on[0] or len(set(on[0])) < len(on[0]):
        raise OptionError(Option("on"), f" should name one or more fields, each once; found {on[0]}")
    if saved is not None:
        expected = saved.settings.on[0]
        if len(on[0]) != len(expected) or any(
            name in expected and name != at for name, at in zip(on[0], expected, strict=True)
        ):
            raise OptionError(
                Option("on"), f" should name the saved model's fields in its order, {expected}; found {on[0]}"
            )
    if relation is None:
        relation = "m:m" if saved is None else saved.settings.relation
    return Settings(on, ids, by, relation)


def name_features(features: Features, fields: Sequence[str], saved: Saved | None) -> dict[str, pl.Expr]:
    listed = [] if features is None else [features] if isinstance(features, pl.Expr | str) else features
    expressions = list(listed.values() if isinstance(listed, Mapping) else listed)
    if not all(isinstance(expression, pl.Expr) for expression in expressions):
        raise OptionError(f"features should be Polars expressions, in a list or by name; found {features!r}")
    names = list(listed) if isinstance(listed, Mapping) else [each.meta.output_name() for each in expressions]
    for place, name in enumerate(names):
        if name in fields or name in names[:place]:
            raise OptionError(f"the name {name!r} is taken by a field or another feature; rename it with .alias()")
    named = dict(zip(names, expressions, strict=True))
    if saved is None:
        return named
    expected = list(saved.learned.feature_scales)
    if set(expected) != set(names):
        raise OptionError(f"a saved model holds no code, so pass its features again: {expected}; found {names}")
    return {name: named[name] for name in expected}
