"""Does the model draw random numbers when it should not, or the same ones when it should draw new ones?"""

from collections.abc import Iterable, Sequence

from fitkit.base.warner import Warner
from fitkit.tracing.dataflow import Graph, Node, ancestors, descendants
from fitkit.tracing.jaxpr import PRODUCTS

_COMPARISONS = ("lt", "le", "gt", "ge", "floor", "round")


def warn_of_dropout(
    graph: Graph, outputs: Sequence[Node], sources: Sequence[Node], batch_number: Node, warner: Warner
) -> None:
    """Warn if a model in evaluation mode applies a random mask, as dropout does.

    A model that samples on purpose is left alone: it adds noise, as a VAE does, or draws with probabilities that it
    has computed. Dropout compares random numbers with a constant.

    Args:
        graph: The trace of the model in evaluation mode.
        outputs: The model's outputs.
        sources: The batch and the parameters, from which a model may compute probabilities.
        batch_number: The input from which the random keys are made.
        warner: Gives the warning.
    """
    used = ancestors(outputs)
    draws = [node for node in used if node.op == "random_bits"]
    if not draws:
        return
    keyed = descendants(graph, [batch_number]).intersection(draws)
    computed = descendants(graph, [node for node in sources if node.shape])
    # A key that the module keeps may give a fixed mask of weights. Dropout splits it, and draws for each row.
    splits = [node for node in used if node.op == "random_split" and node not in computed]
    stored = descendants(graph, graph.inputs)
    from_split_keys = descendants(graph, stored.intersection(splits)).intersection(draws)
    keyed |= {node for node in from_split_keys if len(node.shape) > 1 and node.shape[:1] == outputs[0].shape[:1]}
    random = descendants(graph, keyed)
    if any(map(_makes_a_mask, used & random - computed)):
        warner.warn(
            "dropout_in_evaluation",
            "Dropout is on in evaluation: the model still applies a random mask, so scores are worse than they "
            "should be and equal rows get different predictions. Its flag may be fixed in the code, or kept in a "
            "config object, where fitkit cannot set it. Give __call__ an argument train or deterministic and pass it "
            "on, or set the flag in forward=lambda module, x, train: ....",
        )


def warn_of_fixed_noise(
    graph: Graph, losses: Iterable[Node], batch: Sequence[Node], changing: Iterable[Node], warner: Warner
) -> None:
    """Warn if training draws noise for each row from a key that is the same at every step.

    Args:
        graph: The trace of one training batch.
        losses: What is minimised.
        batch: Its arrays. A draw that does not run along their rows, such as a random projection, may well be fixed.
        changing: The other inputs that differ from step to step.
        warner: Gives the warning.
    """
    rows = batch[0].shape[0]
    used = ancestors(losses)
    draws = {node for node in used if node.op == "random_bits"}
    if not draws or rows == 1:
        return
    from_the_batch = descendants(graph, batch)

    def keeps_the_first_axis(node: Node) -> bool:  # The size of an axis of features may equal the number of rows.
        if node.op == "broadcast_in_dim":
            return node.params["broadcast_dimensions"][:1] == (0,)
        return node.op not in PRODUCTS or node not in from_the_batch

    fixed = draws - from_the_batch - descendants(graph, changing)
    by_row = {node for node in fixed if node.shape[:1] == (rows,)}
    # Under `jax.vmap`, a constant key gives one mask for all rows, which has no axis for them.
    masks = descendants(graph, fixed, through=lambda node: node not in from_the_batch) - descendants(graph, changing)
    drops = any(_is_dropout(node, from_the_batch) and node.inputs[0] in masks for node in used)
    if drops or descendants(graph, by_row, through=keeps_the_first_axis) & from_the_batch:
        warner.warn(
            "fixed_noise",
            "Every training step draws the same random numbers, since their key is a constant such as "
            "jax.random.key(0). Take keys from an nnx.Rngs that the module holds, from self.make_rng in Linen, or "
            "from the argument key of an Equinox module, a plain function or an augmentation.",
        )


def _is_dropout(node: Node, from_the_batch: set[Node]) -> bool:
    """Return whether a value is `where(mask, x / rate, 0)`."""
    if node.op != "select_n" or len(node.inputs) != 3:
        return False
    _, dropped, kept = node.inputs
    return dropped.scalar() == 0 and kept in from_the_batch and kept.source().op == "div"


def _makes_a_mask(node: Node) -> bool:
    """Return whether a value compares random numbers with a rate. Indexing compares too, but whole numbers."""
    if node.op not in _COMPARISONS or not node.inputs[0].is_inexact or _is_inside_a_sampler(node):
        return False
    is_uniform = "_uniform" in node.inputs[0].calls
    return not (is_uniform and node.inputs[-1].scalar() in (0, 1))  # A rate of 0 is a way to turn dropout off.


def _is_inside_a_sampler(node: Node) -> bool:
    """Return whether a value is a step in one of JAX's samplers, such as `_gamma`, which compare numbers too."""
    return any(name.startswith("_") and name != "_bernoulli" and "call" not in name for name in node.calls)
