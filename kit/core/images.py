"""Pictures in chat messages. One may be a PIL image, a file's path or bytes, or a Dataset's undecoded pair of those."""

import hashlib
import io
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kit.core.episodes import Message, Observation, as_messages
from kit.core.errors import KitError

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*")


def is_image(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return str(value).lower().endswith(SUFFIXES) and os.path.isfile(value)
    return is_image_data(value) or (_is_pair(value) and is_image(value["bytes"] or value["path"]))


def is_image_data(value: Any) -> bool:
    """Whether this is a picture itself, and not its address."""
    return value.startswith(_SIGNATURES) if isinstance(value, bytes) else hasattr(value, "getbands")


def open_image(source: Any) -> "Image":
    """The picture in RGB, upright, and on white where it was transparent."""
    from PIL import Image, ImageOps

    if _is_pair(source):
        source = source["bytes"] or source["path"]
    try:
        image = source
        if not isinstance(source, Image.Image):
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
                image = ImageOps.exif_transpose(file)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except (OSError, AttributeError, TypeError, ValueError) as error:
        raise KitError(
            f"{source!r:.80} cannot be read as a picture ({error}). Give a PIL image, or a file's path or bytes."
        ) from None


def image_key(image: "Image") -> str:
    """The same for the same pixels."""
    return hashlib.sha256(f"{image.mode} {image.size}".encode() + image.tobytes()).hexdigest()[:20]


def images_in(observation: Observation) -> list[Any]:
    found: list[Any] = []
    map_images(observation, found.append)
    return found


def without_images(observation: Observation) -> Observation:
    return map_images(observation, lambda image: None)


def map_images(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of some messages or a record, in which whatever stands under the key "image" has been changed."""
    if isinstance(value, list):
        return (
            [map_images(item, change) for item in value] if value and not isinstance(value[0], int | float) else value
        )
    if not isinstance(value, Mapping):
        return value
    return {
        key: change(item) if key == "image" and item is not None else map_images(item, change)
        for key, item in value.items()
    }


def with_image(prompt: Observation, image: Any) -> list[Message]:
    """The picture takes its empty place in the prompt, as TRL writes it, or else opens the last message."""
    *earlier, last = as_messages(prompt)
    parts = [{"type": "text", "text": last["content"]}] if isinstance(last["content"], str) else list(last["content"])
    place = next((n for n, part in enumerate(parts) if part.get("type") == "image" and not part.get("image")), None)
    parts[place or 0 : 0 if place is None else place + 1] = [{"type": "image", "image": image}]
    return [*earlier, last | {"content": parts}]


def as_json(value: Any) -> str:
    """For `json.dumps(default=...)`: a picture's text holds its address, which no two processes share."""
    return image_key(open_image(value)) if is_image_data(value) else str(value)


def _is_pair(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}
