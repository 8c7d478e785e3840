"""Warning of a folder of images that is decoded otherwise than the one on which the model was trained."""

from fitkit.base.warner import Warner
from fitkit.data.encoder import Vocabulary
from fitkit.data.images.decoding import ImageShape
from fitkit.data.images.folder_dataset import image_shape_of
from fitkit.data.stream import Data


def warn_of_another_image_shape(data: Data, vocabulary: Vocabulary, warner: Warner) -> None:
    """Warn of another size or mode than in training, which a network that pools would take without complaint."""
    shape = image_shape_of(data)
    if shape is None or vocabulary.image_shape is None or vocabulary.image_shape == shape:
        return
    trained = ImageShape(*vocabulary.image_shape)
    warner.warn(
        "image_shape",
        f"The model was trained on images read with {trained.as_arguments()}, but these are read with "
        f"{shape.as_arguments()}, so it may do much worse on them. Pass {trained.as_arguments()} to from_folder.",
        subject=shape.as_arguments(),
    )
