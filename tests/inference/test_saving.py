import numpy as np
import pytest
from flax import nnx
from helpers import quiet

import fitkit as fk


def trained_with_lora(trainable):
    model = fk.compile(nnx.LoRALinear(2, 1, lora_rank=1, rngs=nnx.Rngs(0)), loss="mse", trainable=trainable)
    quiet(model, (np.eye(2), np.ones((2, 1)))).fit(1)
    return model


def test_saving_an_adapter_warns_if_the_base_has_trained_too(tmp_path):
    with pytest.warns(fk.FitWarning, match="only=LoRAParam leaves out .*: 'bias', 'kernel'"):
        trained_with_lora(None).save(tmp_path / "adapter.safetensors", only=nnx.LoRAParam)


def test_an_adapter_on_a_frozen_base_makes_up_the_whole_model(tmp_path):
    model = trained_with_lora(nnx.LoRAParam)
    model.save(tmp_path / "adapter.safetensors", only=nnx.LoRAParam)
    later = fk.compile(nnx.LoRALinear(2, 1, lora_rank=1, rngs=nnx.Rngs(0)), loss="mse")
    later.load(tmp_path / "adapter.safetensors", only=nnx.LoRAParam)
    assert later.predict(np.eye(2)).tolist() == model.predict(np.eye(2)).tolist()
