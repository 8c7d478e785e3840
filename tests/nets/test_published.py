import pytest

import fitkit as fk
from fitkit.nets.published import PublishedModel


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "models" / "tiny"
    path.mkdir(parents=True)
    (path / "config.json").write_text('{"hidden_act": "silu"}')
    return path


@pytest.mark.parametrize("source", ["models/tiyn", "./models/tiyn"])
def test_a_mistyped_folder_is_reported_as_a_folder(folder, source):
    with pytest.raises(FileNotFoundError, match=r"no folder .*tiyn\. The nearest name beside it is 'tiny'"):
        PublishedModel(source)


def test_a_file_in_place_of_the_folder_is_refused(folder):
    with pytest.raises(NotADirectoryError, match="Give the folder"):
        PublishedModel(folder / "config.json")


def test_a_folder_without_a_config_is_refused(folder):
    with pytest.raises(fk.CheckpointError, match=r"has no config\.json"):
        PublishedModel("models")


@pytest.mark.parametrize("text", ["{", "[]"])
def test_a_damaged_config_is_refused(folder, text):
    (folder / "config.json").write_text(text)
    with pytest.raises(fk.CheckpointError, match="JSON"):
        PublishedModel(folder)


def test_pickled_weights_are_refused(folder):
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(fk.CheckpointError, match="safetensors only"):
        PublishedModel(folder).weights()


def test_shards_are_given_as_their_folder(folder):
    (folder / "model-00001-of-00002.safetensors").touch()
    assert PublishedModel("models/tiny").weights() == folder


def test_an_option_that_is_not_implemented_is_refused_by_name(folder):
    published = PublishedModel(folder)
    with pytest.raises(ValueError, match=r"hidden_act='silu', which fk\.nets\.ResNet does not implement.*'relu'"):
        published.require("hidden_act", published.config["hidden_act"], ["relu"], net="ResNet")
