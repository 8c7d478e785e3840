"""The settings of a compiled model."""

from dataclasses import asdict, dataclass

from fitkit.base import jsontext


@dataclass(frozen=True)
class Config:
    """What `fk.compile` was given, with defaults filled in. Functions and filters appear by name.

    `lr` is None for a ready Optax transformation, and `weight_decay` for any optimizer of the user's own:
    fitkit does not set them there.
    """

    loss: str
    optimizer: str
    metrics: tuple[str, ...]
    lr: float | None
    weight_decay: float | None
    grad_clip: float | None
    precision: str = "float32"
    rewrite_ops: bool = True
    accumulate: int = 1
    ema: float | None = None
    trainable: str | None = None
    lr_scales: str | None = None
    augment: str | None = None

    def to_json(self) -> str:
        """A document with a format version."""
        return jsontext.dump("config", 1, asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Config":
        """Read what `to_json` wrote, in this release or an earlier one."""
        fields = jsontext.load("config", 1, text)
        return cls(**{**fields, "metrics": tuple(fields["metrics"])})
