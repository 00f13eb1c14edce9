"""The base of every loss, regularizer, class, solver and result."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, dataclass_transform

import jax
from jax.typing import ArrayLike


def static(**options: Any) -> Any:
    """Declare a field that is structure, not a number: changing it recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


class Requirement(NamedTuple):
    """A condition on an argument: `name` must be `wanted`, which is so where `holds`."""

    name: str
    value: ArrayLike | None
    holds: Any
    wanted: str


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
class Module:
    """Makes each subclass a frozen dataclass and a pytree whose numbers are leaves."""

    def __init_subclass__(cls) -> None:
        for name in cls.__annotations__.keys() - vars(cls).keys():
            if inspect.isfunction(found := getattr(cls, name, None)) or isinstance(found, property):
                raise TypeError(
                    f"{cls.__name__}'s field {name!r} hides a method or property. Rename it."
                )
        dataclasses.dataclass(frozen=True)(cls)
        _register(cls)

    def requirements(self) -> Iterable[Requirement]:
        """List the conditions on the fields.

        They are checked at each use, not at construction, because JAX rebuilds these objects to
        hold gradients and batch axes.
        """
        return ()

    @property
    def _runs_in_numpy(self) -> bool:
        """Whether formulas may use it in NumPy. A user's subclass is written against JAX."""
        return type(self).__module__.startswith("jaxerm.")

    def replace(self, **fields: Any) -> Self:
        """Return a copy with the given fields changed."""
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]

    def map_numbers(self, function: Callable[[Any], Any]) -> Self:
        """Apply `function` to each number, taking a list or tuple as one array."""
        return jax.tree.map(function, self, is_leaf=lambda node: isinstance(node, list | tuple))


def _register(cls: Any) -> None:
    """Register a dataclass as a pytree.

    `jax.tree_util.register_dataclass` will not do. In JAX 0.10 its tree structures compare equal
    across classes, so `jit` now and then runs the code of one loss for another.
    """
    fields = dataclasses.fields(cls)
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]

    def flatten(module: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(module, n) for n in leaves], tuple(getattr(module, n) for n in fixed)

    def flatten_with_keys(module: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, structure = flatten(module)
        return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Any:
        return cls(**dict(zip([*fixed, *leaves], [*structure, *children], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
