"""Lining up the pandas objects among a fit's arguments with the rows and columns of X."""

import dataclasses
from typing import Any

from jaxerm._core.module import Module
from jaxerm._core.names import (
    Names,
    are_positions,
    by_name,
    check_indexes,
    is_pandas,
    listed,
    names_of,
    pandas_parts,
)
from jaxerm.regularizers import Regularizer


def aligned(
    X: Any,
    loss: Any,
    regularizer: Regularizer,
    by_feature: dict[str, Any],
    by_member: dict[str, Any] | None,
) -> tuple[Regularizer, list[Any]]:
    """Put the regularizer and the options `by_feature` in the order of X's columns.

    `by_member` is None in a call on one problem. Otherwise it has the other arguments whose frames
    have a row for each member, and a Series of strengths has one for each member too.
    """
    names, numbers = names_of(X), _pandas_numbers(regularizer)
    grids = {k: v for k, v in numbers.items() if by_member is not None and _is_series(v)}
    strengths = {k: v for k, v in numbers.items() if k not in grids and regularizer.separable}
    vectors = {f"the penalty's {k}": a for k, a in regularizer._weight_fields().items()}
    if names is None:  # Nothing says which order is that of X, so they can only be compared.
        groups = getattr(getattr(regularizer, "groups", None), "labels", None)
        given = {**strengths, **vectors, "groups": groups, **by_feature}
        labelled = {name: pandas_parts(value) for name, value in given.items()}
        check_indexes("features", {name: p[0].axes[-1] for name, p in labelled.items() if p})
    if by_member is not None:
        tables = {**strengths, **vectors, **by_feature, **by_member}
        members = {k: v.index for k, v in tables.items() if is_pandas(v) and v.ndim == 2}
        members |= {k: v.index for k, v in (grids | _pandas_numbers(loss)).items() if is_pandas(v)}
        _check_members(members, names)
    # A frame of one column is a grid of scalars.
    ordered = {
        name: by_name(value, names, name)
        for name, value in strengths.items()
        if by_member is None or len(names_of(value) or ()) > 1
    }
    regularizer = regularizer._aligned(names).replace(**ordered)
    return regularizer, [by_name(value, names, name) for name, value in by_feature.items()]


def _is_series(value: Any) -> bool:
    return is_pandas(value) and value.ndim == 1


def _pandas_numbers(part: Module) -> dict[str, Any]:
    """Return the strengths or parameters of a regularizer or loss that are pandas objects."""
    fields = (field.name for field in dataclasses.fields(part))  # type: ignore[arg-type]
    own = (name for name in fields if name not in getattr(part, "_unbatched", ()))
    return {name: getattr(part, name) for name in own if pandas_parts(getattr(part, name))}


def _check_members(indexes: dict[str, Any], names: Names | None) -> None:
    check_indexes("members", indexes)
    if names is None or are_positions(names):
        return
    for name, index in indexes.items():
        if name != "y" and set(index) == set(names):
            raise ValueError(
                f"The index of {name} names the features, {listed(index.tolist())}, but that axis "
                "counts the members of the batch. Numbers for the features go in the penalty's "
                "weights=. For one number per member, pass .to_numpy()."
            )
