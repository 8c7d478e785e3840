import zipfile

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import Net, blobs

import fitkit as fk


def test_saved_predictions_come_back_whole(tmp_path):
    x, y = blobs()
    data = fk.Dataset(pd.DataFrame(x, columns=list("abcd")), np.array(["é", "=1", "c"])[y], weights=np.arange(50))
    p = fk.compile(Net(), loss="cross_entropy").get_preds(data, with_x=True).top_losses(7)
    p.save(tmp_path / "p")
    p.save(tmp_path / "p")
    loaded = fk.Predictions.load(tmp_path / "p")
    pd.testing.assert_frame_equal(loaded.to_pandas(), p.to_pandas())
    assert list(p.to_pandas()) == ["decoded", "target", "loss", "weight", "p_=1", "p_c", "p_é"]
    assert loaded.classes == p.classes
    assert loaded.x.tolist() == x[p.indices].tolist()


def test_bfloat16_outputs_are_saved(tmp_path):
    fk.Predictions(jnp.ones((2, 3), jnp.bfloat16)).save(tmp_path / "half")
    assert fk.Predictions.load(tmp_path / "half").outputs.tolist() == [[1] * 3] * 2


def test_a_damaged_file_is_refused(tmp_path):
    path = tmp_path / "p.npz"
    fk.Predictions(np.full(50, 1.5)).save(path)
    whole = path.read_bytes()
    for damaged in (whole[:-30], whole.replace(np.float64(1.5).tobytes(), bytes(8), 1), b""):
        path.write_bytes(damaged)
        with pytest.raises(fk.CheckpointError, match="cannot be opened"):
            fk.Predictions.load(path)


def test_a_newer_file_is_refused(tmp_path):
    path = tmp_path / "p.npz"
    np.savez(path, fitkit_predictions='{"format": "fitkit.predictions", "version": 2}')
    with pytest.raises(fk.CheckpointError, match="Upgrade"):
        fk.Predictions.load(path)


def test_a_foreign_file_is_never_written_over(tmp_path):
    path = tmp_path / "p.npz"
    np.savez(path, mine=[1])
    with pytest.raises(FileExistsError):
        fk.Predictions([1.0]).save(path)
    assert zipfile.ZipFile(path).namelist() == ["mine.npy"]
