"""The rules, by family of operators. Importing a module enters its rules in the table."""

from . import checks, elementwise, factories, indexing, jagged, layers, pieces, products, reductions, scalars, views

__all__ = [
    "checks",
    "elementwise",
    "factories",
    "indexing",
    "jagged",
    "layers",
    "pieces",
    "products",
    "reductions",
    "scalars",
    "views",
]
