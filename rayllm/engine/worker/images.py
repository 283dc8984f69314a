"""Finds the images in a step's rows, and makes the forward pass's inputs for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.layers.attention import Attention
from rayllm.engine.layers.images import IMAGES, ImageBlock, ImageInputs, MRope
from rayllm.engine.media.decoding import MAX_PIXELS, encode
from rayllm.engine.media.families import Gemma3, Qwen, VisionFamily
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.step import Admission, MediaItem, Step
from rayllm.engine.worker.image_store import ImageStore
from rayllm.engine.worker.slots import Rows


@dataclass(frozen=True)
class PromptImages:
    items: list[MediaItem]
    positions: list[np.ndarray]  # of each item's tokens, between which some families put others
    shifts: np.ndarray | None  # up to the last image's end; see `MRope.shifts`


def mrope_shifts(items: list[MediaItem]) -> np.ndarray:
    """The slot's rope offset is right for the text after the last image. These correct it for all before."""
    shifts, offset = np.zeros((items[-1].end, 3), np.int64), 0
    for item in items:
        assert item.grid
        index = np.arange(item.num_tokens)
        shifts[item.start : item.end] += np.stack([0 * index, *divmod(index, item.grid[1])], 1) - index[:, None]
        shifts[item.end :] += item.rope_delta
        offset += item.rope_delta
    return shifts - offset


class ImageRunner:
    def __init__(self, family: VisionFamily, model: Decoder, device: torch.device, dtype: torch.dtype) -> None:
        self.family = family
        self.device = device
        self.store = ImageStore(family, model.vision_tower, dtype) if model.vision_tower else None
        self.prompts: dict[int, PromptImages] = {}  # by slot, until the last image has been computed
        self.stand_in_id = family.config.text_config.pad_token_id if model.per_layer_embedding else None
        mixers = (layer.mixer for layer in model.layers if isinstance(layer.mixer, Attention))
        self.rotary = next((mixer.transform.rotary for mixer in mixers), None)
        self.axes = None
        if isinstance(family, Qwen) and self.rotary:
            pairs = self.rotary.table.shape[2]
            self.axes = upload(np.pad(family.rope_axes(), (0, pairs))[:pairs], np.int64, device)

    def update(self, step: Step) -> None:
        for digest in step.dropped_images:
            if self.store:
                self.store.drop(digest)
        for admission in step.admissions:
            self.prompts.pop(admission.slot, None)
            if admission.media and admission.num_computed_tokens < admission.media[-1].end:
                self.prompts[admission.slot] = self.describe(admission)

    def describe(self, admission: Admission) -> PromptImages:
        items, is_image = admission.media, np.array(admission.tokens) == self.family.image_token_id
        positions = [item.start + np.flatnonzero(is_image[item.start : item.end]) for item in items]
        return PromptImages(items, positions, None if self.axes is None else mrope_shifts(items))

    def inputs_of(self, step: Step, rows: Rows) -> dict[str, Any] | None:
        """Runs the tower where it must."""
        own_rows = [row for row, slot in enumerate(step.slots) if slot in self.prompts] if self.prompts else []
        if not own_rows:
            return None
        tokens, features, blocks = [np.empty(0, np.int64)], [], []
        shifts = np.zeros((rows.token_count, 3), np.int64)
        for row in own_rows:
            slot, start, first = step.slots[row], step.num_computed_tokens[row], int(rows.starts[row])
            end, prompt = start + step.num_scheduled_tokens[row], self.prompts[slot]
            for item, positions in zip(prompt.items, prompt.positions, strict=True):
                begin, stop = positions.searchsorted([start, end]).tolist()
                if begin == stop:
                    continue
                tokens.append(positions[begin:stop] - start + first)
                if self.store:
                    features.append(self.store.features(item.digest)[:, begin:stop].to(self.device))
                if self.family.max_block:
                    blocks.append(ImageBlock(slot, item.start - start + first, range(item.start, item.end)))
            if prompt.shifts is not None:
                own = prompt.shifts[start:end]
                shifts[first : first + len(own)] = own
            if end >= prompt.items[-1].end:
                del self.prompts[slot]
        return {IMAGES: self.assemble(np.concatenate(tokens), features, blocks, shifts)}

    def assemble(
        self, tokens: np.ndarray, features: list[Tensor], blocks: list[ImageBlock], shifts: np.ndarray
    ) -> ImageInputs:
        mrope = None
        if self.rotary and self.axes is not None:
            mrope = MRope(self.rotary, self.axes, upload(shifts, np.int64, self.device))
        return ImageInputs(
            tokens=upload(tokens, np.int64, self.device),
            features=torch.cat(features, dim=1) if features else None,
            blocks=blocks,
            blocks_in_full_layers=isinstance(self.family, Gemma3),
            mrope=mrope,
            stand_in_id=self.stand_in_id,
        )

    def profile_run(self, max_model_len: int) -> None:
        """Encodes a largest image that fits the context, so that its memory is taken before the cache gets the rest."""
        from PIL import Image

        sides = np.geomspace(32, MAX_PIXELS**0.5, 160).astype(int).tolist()
        counts = {side: self.family.num_tokens(self.family.grid(side, side)) for side in sides}
        side = max(sides, key=lambda side: counts[side] * (counts[side] <= max_model_len))
        if self.store:
            item = MediaItem(b"", 0, 0, counts[side], None, encode(Image.new("RGB", (side, side), "white")))
            self.store.tower(self.store.preprocess(item))
