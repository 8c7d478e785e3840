"""Does the training mode reach the layers that need it?"""

from collections.abc import Sequence

from fitkit.adapters.base import Path, dotted
from fitkit.base.text import short_list
from fitkit.base.warner import Warner
from fitkit.tracing.dataflow import Graph

_FIX = (
    "The flag may be fixed in the code or in a config object, have a name that fitkit does not know, or not be handed "
    "on to an inner module. Give __call__ an argument train or deterministic and pass it on to each layer, or set the "
    "flag in forward=lambda module, x, train: ...."
)


def warn_of_idle_dropout(graph: Graph, dropouts: Sequence[Path], warner: Warner) -> None:
    """Warn if a model has these Dropout layers, but the trace of a training batch draws no random numbers."""
    if dropouts and not any(node.op == "random_bits" for node in graph.nodes):
        names = short_list(sorted(map(dotted, dropouts)))
        warner.warn("evaluation_mode", f"Dropout is off in training, so it does nothing in {names}. {_FIX}", "dropout")


def warn_of_idle_batch_norms(batch_norms: Sequence[Path], warner: Warner) -> None:
    """Warn of these BatchNorms, which have their initial statistics and which training does not update."""
    if batch_norms:
        warner.warn(
            "evaluation_mode",
            f"Training does not update the BatchNorm statistics of {short_list(sorted(map(dotted, batch_norms)))}, "
            f"which stay at their initial values and normalise nothing. {_FIX}",
            subject="statistics",
        )
