"""The translation of each JAX primitive into ONNX operators, by kind of operation."""

from fitkit.shipping.onnx.rules import control_flow, elementwise, products, shapes
from fitkit.shipping.onnx.scope import Rule

RULES: dict[str, Rule] = {
    **control_flow.RULES,
    **elementwise.RULES,
    **products.RULES,
    **shapes.RULES,
}
