"""Pictures in chat messages. One may be a PIL image, a file's path or bytes, or a Dataset's undecoded pair of those."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kit.core.episodes import Message, Observation, Row, as_messages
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
    """A copy of some messages or a record, in which what stands under "image" or "images" has been changed."""
    if isinstance(value, list):
        return (
            [map_images(item, change) for item in value] if value and not isinstance(value[0], int | float) else value
        )
    if not isinstance(value, Mapping):
        return value
    changed = {key: map_images(item, change) for key, item in value.items() if key != "image"}
    if value.get("image") is not None:
        changed["image"] = change(value["image"])
    if isinstance(value.get("images"), list):
        changed["images"] = [change(image) for image in value["images"]]
    return {**value, **changed}


def images_of(row: Row) -> list[Any]:
    """The pictures in a row's column "image", or in TRL's "images"."""
    listed = row["images"] if isinstance(row.get("images"), list) else [row.get("images")]
    return [image for image in listed if is_image(image)] or ([row["image"]] if is_image(row.get("image")) else [])


def with_images(row: Row) -> Observation:
    """A row's prompt, with its pictures."""
    images = images_of(row)
    return with_image(row["prompt"], *images) if images else row["prompt"]


def with_image(prompt: Observation, *images: Any) -> list[Message]:
    """Pictures take the empty places in the prompt, in order. Any left over open the last user message."""
    waiting = [{"type": "image", "image": image} for image in images]
    chat = []
    for message in as_messages(prompt):
        parts = _parts(message["content"])
        if waiting and any(map(_is_place, parts)):
            message = message | {"content": [waiting.pop(0) if waiting and _is_place(p) else p for p in parts]}
        chat.append(message)
    if waiting:
        last = max((n for n, message in enumerate(chat) if message["role"] == "user"), default=-1)
        chat[last] = chat[last] | {"content": waiting + _parts(chat[last]["content"])}
    return chat


def _parts(content: Any) -> list[dict[str, Any]]:
    """TRL marks a picture's place with an empty part, and verl and LLaVA with <image> in the text."""
    if not isinstance(content, str):
        return list(content or [])
    pieces = filter(None, re.split("(<image>)", content))
    return [{"type": "image"} if piece == "<image>" else {"type": "text", "text": piece} for piece in pieces]


def _is_place(part: dict[str, Any]) -> bool:
    return part.get("type") == "image" and not part.get("image")


def as_json(value: Any) -> str:
    """For `json.dumps(default=...)`: a picture's text holds its address, which no two processes share."""
    return image_key(open_image(value)) if is_image_data(value) else str(value)


def _is_pair(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}
