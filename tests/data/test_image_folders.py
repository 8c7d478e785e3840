"""`Dataset.from_folder`: which files it takes, how it decodes them, and a model's life on them."""

import shutil
import unicodedata

import numpy as np
import pytest
from flax import nnx
from helpers import ROOT, hook, output_of, quiet, same_bits, weights_of
from PIL import Image

import fitkit as fk

from_folder = fk.Dataset.from_folder
NOISE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)


def write(root, *names, image=None, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (image or Image.new("RGB", (4, 4))).save(root / name, **options)
    return root


def names_in(data, root):
    return [path.removeprefix(f"{root}/") for path in data.index]


def write_colours(root, colours=("blue", "lime", "red")):
    """Write eight images for each colour, which differ in one pixel."""
    for colour in colours:
        for number in range(8):
            image = Image.new("RGB", (4, 4), colour)
            image.putpixel((0, 0), (30 * number,) * 3)
            write(root, f"{colour}/{number}.png", image=image)
    return root


def colour_model(**options):
    net = nnx.Sequential(lambda images: images.mean((1, 2)), nnx.Linear(3, 3, rngs=nnx.Rngs(0)))
    return fk.compile(net, loss="cross_entropy", lr=0.3, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model that tells the colours apart, and the directory of its run, into which it has also been saved."""
    root = tmp_path_factory.mktemp("trained")
    model = colour_model()
    quiet(model, from_folder(write_colours(root / "images")), batch_size=8, directory=root / "run").fit(4)
    model.save(root / "model.safetensors")
    return model, root


def test_rows_are_the_pixels_over_255_with_the_folders_name(tmp_path):
    data = from_folder(write(tmp_path, "cat/a.png", "dog/b.png", image=Image.fromarray(NOISE)))
    assert data.x.dtype == np.float32
    np.testing.assert_allclose(data.x, [NOISE / 255] * 2, atol=1e-7)
    assert data.y.tolist() == ["cat", "dog"]
    assert repr(data) == "Dataset(2 images of shape (40, 60, 3), with the classes ['cat', 'dog'])"


def test_rows_are_sorted_by_path_and_hidden_files_are_skipped(tmp_path):
    wanted = ["a/10.PNG", "a/2.JpEg", "a/B.bmp", "a/a.webp", "a/more/1.tif", "a b/1.gif"]
    write(tmp_path, *reversed(wanted), "a/.1.png", ".ipynb_checkpoints/1.png", "a/.cache/1.png", "__MACOSX/a/1.png")
    for name in ("a/Thumbs.db", "a/._2.jpg", "README.md"):
        (tmp_path / name).write_text("no image")
    data = from_folder(tmp_path)
    assert names_in(data, tmp_path) == wanted
    assert data.x.shape == (6, 4, 4, 3)


def test_accents_give_one_class_and_order_however_they_are_stored(tmp_path):
    write(tmp_path, unicodedata.normalize("NFD", "élan/1.png"), "fox/1.png")
    assert from_folder(tmp_path).y.tolist() == ["fox", "élan"]


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    write(tmp_path, "data/cat/1.png", "elsewhere/1.png")
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/up").symlink_to(tmp_path / "data")
    assert names_in(from_folder(tmp_path / "data"), tmp_path / "data") == ["cat/1.png", "dog/1.png"]


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (4, 4), 51), (0.2, 0.2, 0.2)),
        ("bits.png", Image.new("1", (4, 4), 1), (1, 1, 1)),
        ("palette.png", Image.new("RGB", (4, 4), (255, 51, 0)).quantize(), (1, 0.2, 0)),
        ("alpha.png", Image.new("RGBA", (4, 4), (255, 0, 0, 204)), (1, 0.2, 0.2)),
        ("clear.png", Image.new("LA", (4, 4), (0, 0)), (1, 1, 1)),
        ("cmyk.tif", Image.new("CMYK", (4, 4), (255, 0, 0, 0)), (0, 1, 1)),
        ("deep.png", Image.fromarray(np.full((4, 4), 1000, np.uint16)), (1000 / 65535,) * 3),
        ("deep.pgm", Image.fromarray(np.full((4, 4), 1000, np.int32)), (1000 / 65535,) * 3),
        ("float.tif", Image.new("F", (4, 4), 0.25), (0.25, 0.25, 0.25)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_mode_becomes_its_colour(tmp_path, name, image, expected):
    write(tmp_path, name, image=image)
    np.testing.assert_allclose(from_folder(tmp_path, size=(2, 3)).x, np.full((1, 2, 3, 3), expected), atol=1e-6)
    grey = np.dot(expected, (0.299, 0.587, 0.114))
    np.testing.assert_allclose(from_folder(tmp_path, mode="L").x, np.full((1, 4, 4, 1), grey), atol=1 / 255)
    assert from_folder(tmp_path, mode="RGBA").x.shape == (1, 4, 4, 4)


def test_floats_beyond_white_are_refused(tmp_path):
    with pytest.raises(fk.DataError, match=r"a\.tif.*from 300 to 300"):
        from_folder(write(tmp_path, "a.tif", image=Image.new("F", (4, 4), 300))).x.sum()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_a_photo_is_turned_upright(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"jpg": {"quality": 100}, "webp": {"lossless": True}}.get(suffix, {})
    write(tmp_path, f"a.{suffix}", image=Image.fromarray(NOISE[..., 0]), exif=exif, **options)
    np.testing.assert_allclose(from_folder(tmp_path).x[0, ..., 0], np.rot90(NOISE[..., 0], turns) / 255, atol=0.01)


def test_large_photos_keep_their_order_and_shrink_to_the_means_of_their_pixels(tmp_path):
    ramp = np.tile(np.linspace(0, 1, 320), (160, 1))
    for number in range(6):
        write(tmp_path, f"{number}.jpg", image=Image.fromarray((50 * number * ramp).astype(np.uint8)))
    expected = np.arange(6)[:, None] * 50 / 255 * ramp[0].reshape(20, 16).mean(1)
    np.testing.assert_allclose(from_folder(tmp_path, size=(10, 20)).x[:, 5, :, 0], expected, atol=0.015)


def test_mixed_sizes_need_a_size(tmp_path):
    write(tmp_path, "a/1.png", "a/2.png")
    write(tmp_path, "b/wide.png", image=Image.new("L", (9, 5)))
    with pytest.raises(fk.ShapeError, match=r"\(4, 4\), in 2 of 3.*b/wide.png has \(5, 9\). Pass size="):
        from_folder(tmp_path)
    assert from_folder(tmp_path, size=6).x.shape == (3, 6, 6, 3)


@pytest.mark.parametrize(("suffix", "kept"), [("jpg", 0.8), ("png", 0.8), ("bmp", 0.8), ("gif", 0.8), ("png", 0)])
def test_a_file_that_is_cut_short_is_named_before_step_1_and_can_be_left_out(tmp_path, suffix, kept):
    write(tmp_path, *(f"a/{number:02}.{suffix}" for number in range(40)), image=Image.fromarray(NOISE))
    bad = tmp_path / f"a/01.{suffix}"
    bad.write_bytes(bad.read_bytes()[: int(kept * bad.stat().st_size)])
    data = from_folder(tmp_path)
    with pytest.raises(fk.DataError, match=f"1 of 40 images cannot be read:\n  {bad}: "):
        quiet(colour_model(), data).fit(1)
    assert len(data[data.index != str(bad)].x) == 39


def test_bytes_after_the_end_of_an_image_are_no_fault(tmp_path):
    with (write(tmp_path, "a.jpg") / "a.jpg").open("ab") as file:
        file.write(b"a phone's video")
    assert len(from_folder(tmp_path).x) == 1


def test_a_stratified_split_opens_no_file_and_keeps_the_paths(tmp_path):
    write(tmp_path, *(f"a/{number}.png" for number in range(8)), *(f"b/{number}.png" for number in range(4)))
    data = from_folder(tmp_path, size=4)
    shutil.rmtree(tmp_path)
    train, valid = data.split(0.25, stratify=True)
    assert valid.y.tolist() == [name[0] for name in names_in(valid, tmp_path)] == ["a", "a", "b"]
    assert sorted([*train.index, *valid.index]) == data.index.tolist()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("cat/2.heic", "Left out 1 file .*'cat/2.heic'"),
        ("3.png", "Left out 1 image .* no class folder holds: '3.png'"),
        ("bird/.keep", r"\['bird'\] hold no images"),
        ("Cat/1.png", "'Cat' and 'cat' differ only in spaces or case"),
    ],
)
def test_what_is_left_out_or_doubtful_is_told(tmp_path, extra, message):
    write(tmp_path, "cat/1.png", "dog/1.png", extra, format="png")
    with pytest.warns(fk.FitWarning, match=message):
        from_folder(tmp_path)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["train/cat/1.png", "test/cat/1.png"], {}, "'train' and 'test', which seem to be splits.*/train'"),
        (["seg_train/cat/1.png", "Val/1.png"], {}, "seem to be splits"),
        (["pets/cat/1.png", "pets/dog/1.png"], {}, "within 'pets', which seem to be the classes"),
        (["cat/1.heic"], {}, "holds no images.*cat/1.heic"),
        (["cat/1.png", "dog/1.png"], {"classes": ["cat", "Dog"]}, r"\['Dog'\].*\['dog'\]"),
        (["cat/1.png"], {"size": (4, 4, 3)}, r"\(height, width\)"),
        (["cat/1.png"], {"mode": "grayscale"}, "'L'"),
    ],
)
def test_a_mistake_is_refused(tmp_path, names, options, message):
    with pytest.raises(ValueError, match=message):
        from_folder(write(tmp_path, *names, format="png"), **options)


def test_a_train_may_be_a_class(tmp_path):
    assert from_folder(write(tmp_path, "train/1.png", "car/1.png")).y.tolist() == ["car", "train"]


def test_folders_that_classes_lacks_are_left_out_with_a_warning(tmp_path):
    with pytest.warns(fk.FitWarning, match=r"\['b'\] .* left out"):
        data = from_folder(write(tmp_path, "a/1.png", "b/1.png", "c/1.png"), classes=["c", "a"])
    assert data.y.tolist() == ["a", "c"]


def test_classes_gives_the_order_of_the_outputs(tmp_path):
    data = from_folder(write_colours(tmp_path, ["blue", "red"]), classes=["red", "lime", "blue"])
    assert colour_model().get_preds(data).classes == ("red", "lime", "blue")


def test_a_folder_that_lacks_a_class_keeps_the_labels(trained, tmp_path):
    model, _ = trained
    assert model.evaluate(from_folder(write_colours(tmp_path, ["lime", "red"])))["accuracy"] == 1


def test_images_without_classes_can_be_predicted(trained):
    model, root = trained
    predictions = model.get_preds(from_folder(root / "images/red"))
    assert predictions.targets is None
    assert predictions.decoded.tolist() == ["red"] * 8


def test_the_top_losses_lead_back_to_the_files(trained, tmp_path):
    model, _ = trained
    write(write_colours(tmp_path), "red/misfiled.png", image=Image.new("RGB", (4, 4), "blue"))
    predictions = model.get_preds(from_folder(tmp_path)[1:])
    predictions.save(tmp_path / "saved.npz")
    for same in (predictions, fk.Predictions.load(tmp_path / "saved.npz")):
        assert same.top_losses(1).index.tolist() == [str(tmp_path / "red/misfiled.png")]
    (panel,) = predictions.plot_top_losses(1)
    assert panel.get_title().startswith("misfiled.png")
    assert (panel.images[0].get_array() == (0, 0, 1)).all()


@pytest.mark.parametrize(("source", "use"), [("model.safetensors", "predict"), ("run", "evaluate")])
def test_a_loaded_model_tells_of_another_size(trained, source, use):
    _, root = trained
    model = colour_model()
    model.load(root / source)
    with pytest.raises(fk.FitWarning, match=r'size=8, mode="RGB".* Pass size=4, mode="RGB"'):
        getattr(model, use)(from_folder(root / "images", size=8))


def test_the_stored_model_still_knows_its_classes_and_size(trained):
    model = colour_model()
    model.load(ROOT / "tests/stored/images-v1/model.safetensors")
    folder = trained[1] / "images/lime"
    assert model.get_preds(from_folder(folder)).decoded.tolist() == ["lime"] * 8
    with pytest.raises(fk.FitWarning, match="Pass size=4"):
        model.predict(from_folder(folder, size=2))


def test_another_mode_in_validation_is_told(trained):
    folder = trained[1] / "images"
    with pytest.raises(fk.FitWarning, match='mode="L"'):
        quiet(colour_model(), from_folder(folder), from_folder(folder, mode="L"), batch_size=8).fit(1)


@pytest.mark.parametrize("change", ["rename", "replace"])
def test_a_resume_notices_other_files(trained, tmp_path, change):
    shutil.copytree(trained[1], tmp_path, dirs_exist_ok=True)
    if change == "rename":
        (tmp_path / "images/blue/2.png").rename(tmp_path / "images/blue/2a.png")
    else:
        write(tmp_path, "images/blue/2.png")
    data = from_folder(tmp_path / "images")
    with pytest.raises(fk.CheckpointError, match="train data files: was 24 images"):
        quiet(colour_model(), data, batch_size=8, directory=tmp_path / "run", if_exists="resume").fit(4)


@pytest.mark.slow
def test_a_fit_may_go_on_at_another_size(trained):
    folder = trained[1] / "images"
    model = colour_model()
    for size in (2, 4):
        quiet(model, from_folder(folder, size=size), from_folder(folder, size=size)).fit(1)


@pytest.mark.slow
def test_a_fit_resumes_exactly_on_a_moved_folder_and_equals_one_on_arrays(tmp_path):
    def fit(data, callbacks=(), **options):
        model = colour_model(augment=[fk.augment.rotate(), fk.augment.zoom(), fk.augment.brightness()])
        return model, quiet(model, data, batch_size=8, **options).fit(3, callbacks=callbacks)

    data = from_folder(write_colours(tmp_path / "images"))
    whole, _ = fit((data.x, data.y))
    _, stopped = fit(data, directory=tmp_path / "run", callbacks=[hook(4, on_interval=lambda run: run.stop())])
    assert stopped.stop_reason
    moved = from_folder((tmp_path / "images").rename(tmp_path / "moved"))
    resumed, _ = fit(moved, directory=tmp_path / "run", if_exists="resume")
    assert same_bits(weights_of(resumed.module), weights_of(whole.module))


@pytest.mark.slow
def test_a_new_process_predicts_the_same(trained):
    model, root = trained
    script = """
        import sys, fitkit as fk
        from flax import nnx
        net = nnx.Sequential(lambda images: images.mean((1, 2)), nnx.Linear(3, 3, rngs=nnx.Rngs(1)))
        model = fk.compile(net, loss="cross_entropy")
        model.load(sys.argv[1] + "/model.safetensors")
        predictions = model.get_preds(fk.Dataset.from_folder(sys.argv[1] + "/images/lime"))
        print(predictions.decoded.tolist(), predictions.preds.tolist())
    """
    own = model.get_preds(from_folder(root / "images/lime"))
    assert output_of(script, root).strip() == f"{['lime'] * 8} {own.preds.tolist()}"
