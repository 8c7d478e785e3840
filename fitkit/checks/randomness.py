"""Does the model draw random numbers when it should not, or the same ones when it should draw new ones?"""

from collections.abc import Iterable

from fitkit.base.warner import Warner
from fitkit.tracing.dataflow import Graph, Node, ancestors, descendants

_COMPARISONS = ("lt", "le", "gt", "ge", "floor")


def warn_of_dropout(graph: Graph, outputs: Iterable[Node], batch_number: Node, warner: Warner) -> None:
    """Warn if a model in evaluation mode applies a random mask, as dropout does.

    A model that samples on purpose is left alone: it adds noise, as a VAE does, or draws with probabilities that it
    has computed. Dropout compares random numbers with a constant.

    Args:
        graph: The trace of the model in evaluation mode.
        outputs: The model's outputs.
        batch_number: The input from which the random keys are made.
        warner: Gives the warning.
    """
    used = ancestors(outputs)
    draws = [node for node in used if node.op == "random_bits"]
    if not draws:
        return
    keyed = descendants(graph, [batch_number])
    random = descendants(graph, keyed.intersection(draws))
    computed = descendants(graph, [node for node in graph.inputs if node.shape])
    if any(node.op in _COMPARISONS and not _is_inside_a_sampler(node) for node in used & random - computed):
        warner.warn(
            "dropout_in_evaluation",
            "Dropout is on in evaluation: the model still applies a random mask, so scores are worse than they "
            "should be and equal rows get different predictions. Its flag may be fixed in the code, or kept in a "
            "config object, where fitkit cannot set it. Give __call__ an argument train or deterministic and pass it "
            "on, or set the flag in forward=lambda module, x, train: ....",
        )


def warn_of_fixed_noise(
    graph: Graph, losses: Iterable[Node], changing: Iterable[Node], rows: int, warner: Warner
) -> None:
    """Warn if training draws noise for each row from a key that is the same at every step.

    Args:
        graph: The trace of one training batch.
        losses: What is minimised.
        changing: The inputs that differ from step to step.
        rows: The number of rows in the batch. A draw of another shape, such as a random projection, may well be fixed.
        warner: Gives the warning.
    """
    draws = [node for node in ancestors(losses) if node.op == "random_bits" and node.shape[:1] == (rows,)]
    if draws and rows > 1 and not descendants(graph, changing).issuperset(draws):
        warner.warn(
            "fixed_noise",
            "Every training step draws the same random numbers, since their key is a constant such as "
            "jax.random.key(0). Take keys from an nnx.Rngs that the module holds, from self.make_rng in Linen, or "
            "in an augmentation from its key argument.",
        )


def _is_inside_a_sampler(node: Node) -> bool:
    """Return whether a value is a step in one of JAX's samplers, such as `_gamma`, which compare numbers too."""
    return any(name.startswith("_") and name != "_bernoulli" and "call" not in name for name in node.calls)
