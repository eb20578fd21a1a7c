import io

from fastowl.data.images import decode_image
from fastowl.data.labels import attach_labels
from fastowl.data.readers import read_images
from tests.factories import make_color_images


def read_labeled(data, labels=None, **options):
    """Return the images and labels that `fit` and `teach` would learn."""
    return attach_labels(read_images(data, **options), labels)


def decode_pixels(images):
    return [decode_image(source).tobytes() for source in images.sources]


def encode_image(image, image_format="png", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def write_images(root, *paths):
    """Write a different PNG image to each path, whatever its extension."""
    for path, image in zip(paths, make_color_images("red", len(paths)), strict=True):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(encode_image(image))
    return root
