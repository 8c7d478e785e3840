"""The translation of each JAX primitive into ONNX operators, by kind of operation."""

from fitkit.shipping.onnx.rules import (
    control_flow,
    elementwise,
    indexing,
    pooling,
    products,
    reductions,
    shapes,
    sorting,
    special_functions,
)
from fitkit.shipping.onnx.scope import Rule

RULES: dict[str, Rule] = {
    **control_flow.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **pooling.RULES,
    **products.RULES,
    **reductions.RULES,
    **shapes.RULES,
    **sorting.RULES,
    **special_functions.RULES,
}
