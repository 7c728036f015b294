"""Pictures as tokens. The vision tower is frozen, so a picture is encoded once, and then is a prefix like any other."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from kit.core.images import image_key, open_image

if TYPE_CHECKING:
    from PIL.Image import Image

# In the host's memory: the pixels, and what the tower made of them.
KEPT_BYTES = 2**30
KEPT_FOR_THE_REFERENCE = 32


@dataclass(eq=False)
class Picture:
    image: "Image"
    key: str
    # What stands for it in a context: its patches, and the model's markers around them.
    ids: list[int] = field(default_factory=list)
    # The whitespace that the processor puts before and after those, which is tokenized with the text beside it.
    margins: tuple[str, str] = ("", "")
    # A row for each patch. The reference path leaves them to the model.
    features: torch.Tensor | None = None

    @property
    def size(self) -> int:
        return 4 * self.image.width * self.image.height + (0 if self.features is None else self.features.nbytes)


class Patch(int):
    """A token of a picture. Its id is that picture's alone, so two contexts are equal only if their pictures are."""

    picture: Picture
    row: int
    # Under Qwen's rotary embedding: its time, height and width less its place in the sequence;
    # and how far the tokens after it are moved, as a picture takes up only as many positions as its longer side.
    offsets: tuple[int, int, int] = (0, 0, 0)
    shift = 0


def pictures_in(ids: list[int]) -> list[Picture]:
    return [token.picture for token in ids if isinstance(token, Patch) and token.row == 0]


def model_inputs(batch: list[list[int]], vision: "Vision | None", device: torch.device) -> AbstractContextManager[dict]:
    """For the model's own forward pass. A sequence with pictures is a batch by itself."""
    if vision and pictures_in(batch[0]):
        (ids,) = batch
        return vision.showing(ids)
    return nullcontext({"input_ids": torch.tensor(batch, device=device)})


class Vision:
    def __init__(self, model: Any, processor: Any) -> None:
        self.processor, self._model = processor, model.get_base_model()
        self.placeholder: str = processor.image_token
        # The fast path turns this on, as it reads the features itself.
        self.encodes = False
        self._patch_id: int = self._model.config.image_token_id
        self._pictures: OrderedDict[str, Picture] = OrderedDict()
        self._outputs: OrderedDict[tuple[str, ...], Any] = OrderedDict()

    def picture(self, source: Any) -> Picture:
        image = open_image(source)
        key = image_key(image)
        if key not in self._pictures:
            # A copy, as an environment may draw on its own again.
            self._pictures[key] = self._read(Picture(image.copy(), key))
            while sum(picture.size for picture in self._pictures.values()) > KEPT_BYTES and len(self._pictures) > 1:
                self._pictures.popitem(last=False)
        self._pictures.move_to_end(key)
        return self._pictures[key]

    @contextmanager
    def showing(self, ids: list[int]) -> Iterator[dict[str, torch.Tensor]]:
        """The inputs of the model's own forward pass or `generate`, for one sequence that holds pictures."""
        pictures, inner = pictures_in(ids), self._model.model
        inputs = self._processed([picture.image for picture in pictures])
        is_patch = torch.tensor([[isinstance(token, Patch) for token in ids]], device=self._model.device)
        plain = torch.tensor([[0 if isinstance(token, Patch) else token for token in ids]], device=self._model.device)
        # The model may write the patch token itself, and would then look for a patch to put there.
        stray = plain == self._patch_id
        inputs |= {"input_ids": plain.masked_fill(stray, 0).masked_fill(is_patch, self._patch_id)}
        inputs |= {"attention_mask": torch.ones_like(plain)}
        inputs |= {name: is_patch.long() for name in ("mm_token_type_ids", "token_type_ids") if name in inputs}

        def restore_strays(embedding: Any, _: Any, output: torch.Tensor) -> torch.Tensor:
            whole = output.shape[:2] == stray.shape
            return output.where(~stray[..., None], embedding.weight[self._patch_id]) if whole else output

        def encode_once(*args: Any, **kwargs: Any) -> Any:
            keys = tuple(picture.key for picture in pictures)
            if keys not in self._outputs:
                with torch.no_grad():
                    self._outputs[keys] = type(inner).get_image_features(inner, *args, **kwargs)
                if len(self._outputs) > KEPT_FOR_THE_REFERENCE:
                    self._outputs.popitem(last=False)
            return self._outputs[keys]

        inner.get_image_features = encode_once
        try:
            with self._model.get_input_embeddings().register_forward_hook(restore_strays):
                yield inputs
        finally:
            del inner.get_image_features

    def _processed(self, images: list["Image"]) -> dict[str, torch.Tensor]:
        text = self.placeholder * len(images)
        inputs = self.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
        return dict(inputs.to(self._model.device))

    @torch.no_grad()
    def _read(self, picture: Picture) -> Picture:
        inputs = self._processed([picture.image])
        ids = inputs["input_ids"][0].tolist()
        # Above every vocabulary, and within 63 bits.
        first = (1 << 62) + (int(picture.key[:10], 16) << 20)
        patches = [Patch(first + row) for row in range(ids.count(self._patch_id))]
        for row, patch in enumerate(patches):
            patch.picture, patch.row = picture, row
        if "image_grid_thw" in inputs:
            _, height, width = (inputs["image_grid_thw"][0] // self.processor.image_processor.merge_size).tolist()
            for row, patch in enumerate(patches):
                patch.offsets = (-row, row // width - row, row % width - row)
            patches[-1].shift = max(height, width) - len(patches)
        waiting = iter(patches)
        decode = self.processor.tokenizer.decode
        solid = [at for at, token in enumerate(ids) if token == self._patch_id or not decode([token]).isspace()]
        start, end = solid[0], solid[-1] + 1
        picture.margins = decode(ids[:start]), decode(ids[end:])
        picture.ids = [next(waiting) if token == self._patch_id else token for token in ids[start:end]]
        if self.encodes:
            pixels = {name: value for name, value in inputs.items() if name.startswith(("pixel_", "image_"))}
            features = self._model.model.get_image_features(**pixels, return_dict=True).pooler_output
            picture.features = torch.cat(list(features)).cpu()
        return picture
