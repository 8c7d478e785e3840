"""A file name that promises another format is told."""

import pytest
from helpers import level_trainer, zeros

import fitkit as fk

X, _ = zeros(2)


@pytest.mark.parametrize(
    ("name", "write", "advice"),
    [
        ("m.keras", lambda model, path: model.save(path), "Keras format.*'m.safetensors'"),
        ("m.PT", lambda model, path: model.save(path), "PyTorch format"),
        ("m.tflite", lambda model, path: model.export(path, X), "TensorFlow Lite format.*'m.jax'"),
        ("m.safetensors", lambda model, path: model.export(path, X), "export writes the jax.export format"),
        ("p.csv", lambda model, path: model.get_preds(X).save(path), "CSV format.*to_pandas"),
    ],
)
def test_a_foreign_suffix_is_told_and_the_file_is_written(tmp_path, name, write, advice):
    with pytest.warns(fk.FitWarning, match=advice):
        write(level_trainer().model, tmp_path / name)
    assert (tmp_path / name).is_file()


@pytest.mark.parametrize("name", ["model", "lr-0.01", "m.ckpt", "m.safetensors"])
def test_a_name_that_promises_nothing_else_is_not_told(tmp_path, name):
    level_trainer().model.save(tmp_path / name)


def test_loading_a_file_of_another_format_names_that_format(tmp_path):
    (tmp_path / "m.keras").write_bytes(b"PK\3\4" + bytes(50))
    with pytest.raises(fk.CheckpointError, match="in the Keras format"):
        level_trainer().model.load(tmp_path / "m.keras")
