"""`Bert.pretrained`, against the PyTorch models of transformers."""

import json

import numpy as np
import pytest
from flax import nnx

import fitkit as fk
from fitkit.nets import Bert

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
INPUTS = {
    "input_ids": np.array([[3, 5, 8, 2, 9], [4, 7, 0, 0, 0]]),
    "attention_mask": np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]),
    "token_type_ids": np.array([[0, 0, 1, 1, 1], [0, 1, 0, 0, 0]]),
}


def stored(architecture, folder, **saving):
    """Save a tiny model of transformers, with weights large enough to show any difference, and return it."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
    config = transformers.BertConfig(
        vocab_size=10, max_position_embeddings=6, num_labels=3, layer_norm_eps=0.01, **sizes
    )
    reference = getattr(transformers, architecture)(config).eval().requires_grad_(False)
    for weight in reference.parameters():
        weight.normal_(0, 0.7)
    reference.save_pretrained(folder, **saving)
    return reference


def first_output(reference, inputs=INPUTS):
    import torch

    with torch.no_grad():
        return reference(**{name: torch.as_tensor(array) for name, array in inputs.items()})[0].numpy()


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("model_type", "roberta"),
        ("model_type", "distilbert"),
        ("model_type", "mpnet"),
        ("position_embedding_type", "relative_key"),
        ("is_decoder", True),
        ("add_cross_attention", True),
        ("hidden_act", "gelu_new"),
        ("pruned_heads", {"0": [1]}),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, option, value):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", option: value}))
    with pytest.raises(ValueError, match="does not implement") as caught:
        Bert.pretrained(tmp_path)
    assert f"{option}={value!r}" in str(caught.value)


@pytest.mark.slow
def test_minilm_matches_pytorch_on_texts_with_and_without_padding():
    import transformers

    texts = ["A short text.", "A much longer text, beside which the first one needs a good deal of padding."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    padded = dict(tokenizer(texts, padding=True, return_tensors="np"))
    expected = first_output(transformers.AutoModel.from_pretrained(MINILM), padded)

    net = Bert.pretrained(MINILM, lora_rank=8)
    assert_same(net(**padded), expected)
    rows = fk.compile(net, loss="mse").predict(tokenizer(texts))
    for row, whole, mask in zip(rows, expected, padded["attention_mask"], strict=True):
        assert_same(row, whole[mask == 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture",
    ["BertModel", "BertForPreTraining", "BertForMaskedLM", "BertForQuestionAnswering", "BertForSequenceClassification"],
)
def test_hidden_states_match_pytorch_whatever_head_was_stored(tmp_path, architecture):
    reference = stored(architecture, tmp_path)
    assert_same(Bert.pretrained(tmp_path)(**INPUTS), first_output(reference.base_model))


@pytest.mark.slow
def test_shards_load(tmp_path):
    reference = stored("BertModel", tmp_path, max_shard_size=2000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same(Bert.pretrained(tmp_path)(**INPUTS), first_output(reference))


@pytest.mark.slow
def test_the_names_of_early_files_load(tmp_path):
    from safetensors.numpy import load_file, save_file

    reference = stored("BertForMaskedLM", tmp_path)
    path = tmp_path / "model.safetensors"
    early = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array.copy()
        for name, array in load_file(path).items()
    }
    save_file(early | {"bert.embeddings.position_ids": np.arange(6)[None]}, path)
    assert_same(Bert.pretrained(tmp_path)(**INPUTS), first_output(reference.bert))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "pooling"), [("BertForSequenceClassification", None), ("BertForTokenClassification", "none")]
)
def test_a_stored_classifier_is_kept_only_for_its_own_classes_and_pooling(tmp_path, architecture, pooling):
    reference = stored(architecture, tmp_path)
    assert_same(Bert.pretrained(tmp_path, 3, pooling=pooling)(**INPUTS), first_output(reference))
    for new in (Bert.pretrained(tmp_path, 2, pooling=pooling), Bert.pretrained(tmp_path, 3, pooling="mean")):
        assert not new.head.bias[...].any()


@pytest.mark.slow
def test_a_new_head_gets_the_mean_of_the_real_tokens_or_the_first(tmp_path):
    hidden = first_output(stored("BertModel", tmp_path))
    mean = hidden.mean(axis=1, where=INPUTS["attention_mask"][..., None] == 1)
    for pooling, pooled in ((None, mean), ("cls", hidden[:, 0])):
        net = Bert.pretrained(tmp_path, classes=2, pooling=pooling)
        assert_same(net(**INPUTS), pooled @ net.head.kernel[...])


@pytest.mark.slow
def test_adapters_start_as_the_identity_and_can_learn(tmp_path):
    stored("BertModel", tmp_path)
    adapted = Bert.pretrained(tmp_path, classes=2, lora_rank=2)
    np.testing.assert_array_equal(adapted(**INPUTS), Bert.pretrained(tmp_path, classes=2)(**INPUTS))
    model = fk.compile(adapted, loss="cross_entropy", trainable=nnx.LoRAParam)
    fk.Trainer(model, (INPUTS, np.array([0, 1]))).fit(1)
    assert adapted.blocks[0].attention.value.lora.lora_b[...].all()


@pytest.mark.slow
def test_a_config_with_fewer_blocks_than_the_weights_is_refused(tmp_path):
    stored("BertModel", tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 1}))
    with pytest.raises(fk.ShapeError, match=r"layer\.1|blocks\.1"):
        Bert.pretrained(tmp_path)
