"""What the processes of a run must have in common: weights, data, the model, and the decision to stop."""

from collections.abc import Callable, Mapping
from typing import Any

from fitkit.data.arrays import checksum_of
from fitkit.parallel.team import Team

SAME_SCRIPT = "Run the same script, with the same arguments and packages, in every process."


def require_same_weights(team: Team, named_weights: Callable[[], Mapping[str, Any]]) -> None:
    """JAX takes each process's word for a replicated array, so copies that differ would drift apart unseen."""
    if not team.is_alone:
        whole = {k: leaf for k, leaf in named_weights().items() if not shards.is_split(leaf)}
        team.require_same(
            "their weights",
            {name: f"checksum {checksum_of(shards.to_host(leaf)):08x}" for name, leaf in whole.items()},
            "Build the module from the same seed in every process, and make any edit to it in all of them.",
            ValueError,
        )
