"""What an ONNX export says about itself. docs/formats.md lists the entries."""

import json
from collections.abc import Mapping

from fitkit.base import jsontext
from fitkit.base.jsontext import JsonValue
from fitkit.storage.onnx_file import DOCUMENT_KEY, document


def metadata_of(
    facts: Mapping[str, JsonValue], inputs: list[JsonValue], outputs: Mapping[str, object]
) -> dict[str, str]:
    """Return the entries of the metadata.

    Args:
        facts: The package's facts.
        inputs: The description of each of the graph's inputs.
        outputs: For each of the graph's outputs by its name, the key of the model's output that it is part of.
    """
    heads = {head["key"]: head for head in facts["outputs"]}
    described = [_describe(name, heads.get(key) or heads.get(None)) for name, key in outputs.items()]
    plain = {"columns": facts["columns"]}
    for field in ("classes", "task", "meaning"):
        by_name = {output["name"]: output[field] for output in described}
        plain[field] = by_name if len(described) > 1 else described[0][field]
    entries = {field: json.dumps(jsontext.spell_non_finite(value)) for field, value in plain.items()}
    return {**entries, DOCUMENT_KEY: document({"inputs": inputs, "outputs": described, "prepare": facts["prepare"]})}


def _describe(name: str, head: JsonValue) -> dict[str, JsonValue]:
    """Describe an output. One that no loss reads has no `head`."""
    if head is None:
        return {"name": name, "task": None, "classes": None, "meaning": "values", "quantiles": None}
    if head["task"] == "regression":
        meaning = "quantiles" if head["quantiles"] else "values"
    else:
        meaning = "probabilities" if head["squashing"] else "logits"
    known = {field: head[field] for field in ("task", "classes")}
    return {"name": name, **known, "meaning": meaning, "quantiles": head["quantiles"] or None}
