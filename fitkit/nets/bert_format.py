"""How transformers stores a BERT: the settings in its `config.json`, and the names of its arrays."""

from fitkit.base.arguments import Unchecked
from fitkit.base.jsontext import JsonValue
from fitkit.nets.published import PublishedModel

# For each argument of `Bert`: its name in a config, and its value where a config leaves it out.
_SETTINGS = {
    "vocab_size": ("vocab_size", 30522),
    "width": ("hidden_size", 768),
    "depth": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "mlp_width": ("intermediate_size", 3072),
    "max_positions": ("max_position_embeddings", 512),
    "token_types": ("type_vocab_size", 2),
    "dropout": ("hidden_dropout_prob", 0.1),
    "attention_dropout": ("attention_probs_dropout_prob", 0.1),
    "epsilon": ("layer_norm_eps", 1e-12),
    "padding_id": ("pad_token_id", 0),
}

# The options that change what the network computes, with the values that `Bert` implements. The first is the default.
_OPTIONS: dict[str, tuple[JsonValue, ...]] = {
    "hidden_act": ("gelu", "gelu_python"),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
    "quantization_config": (None,),
    "auto_map": (None,),  # The model brings code of its own.
}

# Stored arrays that `Bert` has no layer for: constants, and the heads for pretraining and for question answering.
NEVER_USED = ("position_ids", "token_type_ids", "cls", "qa_outputs")

# Each stored part of a name, and ours. They are replaced in this order.
_PARTS = {
    "bert": "",
    "word_embeddings": "tokens",
    "position_embeddings": "positions",
    "token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "embeddings.norm",
    "encoder.layer": "blocks",
    "attention.self": "attention",
    "attention.output.dense": "attention.out",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "expand",
    "output.dense": "contract",
    "output.LayerNorm": "output_norm",
    "pooler.dense": "pooler",
    "classifier": "head",
    "gamma": "weight",
    "beta": "bias",
}


def constructor_arguments(published: PublishedModel) -> dict[str, Unchecked]:
    """Return the arguments with which `Bert` has this model's shape. Refuse a model that it does not implement."""
    config = published.config
    published.require("model_type", config.get("model_type", config.get("architecture")), ["bert"], net="Bert")
    for option, implemented in _OPTIONS.items():
        published.require(option, config.get(option, implemented[0]), implemented, net="Bert")
    return {argument: config.get(name, default) for argument, (name, default) in _SETTINGS.items()}


def pooling_of_classifier(published: PublishedModel) -> str | None:
    """Return the pooling with which the model's stored classifier was trained, or None if it has none."""
    architectures = published.config.get("architectures")
    if architectures in (["BertForSequenceClassification"], ["BertForMultipleChoice"]):
        return "pooler"
    return "none" if architectures == ["BertForTokenClassification"] else None


def our_name(stored: str) -> str:
    """Return the name of a stored array with the path of its layer in `Bert`."""
    name = f".{stored}."
    for theirs, ours in _PARTS.items():
        name = name.replace(f".{theirs}.", f".{ours}.")
    return name.strip(".")
