"""What each family makes of an image: its tokens, which follow from its size, and its pixels.

The pixels come from transformers' image processors, in the form that needs only pillow.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from functools import lru_cache
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rayllm.engine.media.config import VisionConfig
from rayllm.errors import SetupError

Spell = Callable[[int], str]  # a token's text, from its id
Pixels = dict[str, Any]  # the arguments of the model's `get_image_features`


class Grid(NamedTuple):
    """Of tokens; or for Idefics3, of tiles."""

    rows: int
    columns: int


class VisionFamily(ABC):
    processor_class: ClassVar[tuple[str, str]]  # transformers' package, and the start of the class's name
    inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)
    forced: ClassVar[dict[str, Any]] = {}  # settings of the processor that the count of tokens relies on
    has_mrope = False  # whether an image's tokens have positions on three axes
    max_block = 0  # if an image's tokens all see one another, the most that it has

    def __init__(self, vision: VisionConfig) -> None:
        from transformers import AutoConfig

        package, name = self.processor_class
        self.vision = vision
        self.config = AutoConfig.for_model(**deepcopy(vision.model))
        self.image_token_id: int = self.config.image_token_id
        self.module = import_module(f"transformers.models.{package}.image_processing_pil_{package}")
        settings = deepcopy(vision.image_processor) | self.forced
        self.processor = getattr(self.module, f"{name}ImageProcessorPil").from_dict(settings)

    @abstractmethod
    def grid(self, height: int, width: int) -> Grid: ...

    @abstractmethod
    def count_tokens(self, pixels: Pixels) -> int:
        """How many the tower will make."""

    def num_tokens(self, grid: Grid) -> int:
        return grid.rows * grid.columns

    def placeholder(self, spell: Spell) -> str:
        """The token that stands for an image in a prompt, until `expand` replaces it."""
        return spell(self.image_token_id)

    def marker(self, spell: Spell) -> str:
        """What the family's chat template writes for an image."""
        return self.placeholder(spell)

    def expand(self, grid: Grid, spell: Spell) -> str:
        return spell(self.image_token_id) * self.num_tokens(grid)

    def preprocess(self, image: Any) -> Pixels:
        arrays = self.processor([image], return_tensors="np")
        return {name: arrays[name] for name in self.inputs}


class Llava(VisionFamily):
    processor_class = "llava", "Llava"  # CLIP's, with padding to a square if the checkpoint asks for it

    def __init__(self, vision: VisionConfig) -> None:
        super().__init__(vision)
        if not vision.image_processor.get("image_processor_type", "").startswith("Llava"):
            self.processor.do_pad = False  # to the others it means the padding of a batch
        if self.config.vision_config.model_type == "pixtral":
            raise ValueError("Pixtral's tower is served only in a Mistral3 checkpoint")

    def grid(self, height: int, width: int) -> Grid:
        tower = self.config.vision_config
        has_class_token = tower.model_type == "clip_vision_model"
        is_dropped = self.config.vision_feature_select_strategy == "default"
        return Grid(1, (tower.image_size // tower.patch_size) ** 2 + has_class_token - is_dropped)

    def count_tokens(self, pixels: Pixels) -> int:
        size = self.config.vision_config.image_size
        return self.num_tokens(self.grid(size, size)) * (pixels["pixel_values"].shape[-2:] == (size, size))


class Idefics3(VisionFamily):
    """Tiles, and then the whole image at a tile's size."""

    processor_class = "idefics3", "Idefics3"
    forced: ClassVar = {"do_resize": True, "do_pad": False}  # the tiles of one image are alike

    @property
    def tile_tokens(self) -> int:
        tower = self.config.vision_config
        return (tower.image_size // tower.patch_size) ** 2 // self.config.scale_factor**2

    def grid(self, height: int, width: int) -> Grid:
        return Grid(*self.processor.get_number_of_image_patches(height, width, {})[1:])

    def num_tokens(self, grid: Grid) -> int:
        return (grid.rows * grid.columns + 1) * self.tile_tokens

    def count_tokens(self, pixels: Pixels) -> int:
        _, tiles, _, size, _ = pixels["pixel_values"].shape
        return tiles * self.tile_tokens * (size == self.config.vision_config.image_size)

    def expand(self, grid: Grid, spell: Spell) -> str:
        edge, tile = "<fake_token_around_image>", spell(self.image_token_id) * self.tile_tokens
        rows = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(grid.columns)) + "\n"
            for row in range(grid.rows)
        ]
        return "".join(rows) + "\n" * bool(rows) + f"{edge}<global-img>{tile}{edge}"


class Qwen(VisionFamily):
    processor_class = "qwen2_vl", "Qwen2VL"
    inputs = "pixel_values", "image_grid_thw"
    forced: ClassVar = {"do_resize": True}
    has_mrope = True

    def grid(self, height: int, width: int) -> Grid:
        size, unit = self.processor.size, self.processor.patch_size * self.processor.merge_size
        height, width = self.module.smart_resize(height, width, unit, size["shortest_edge"], size["longest_edge"])
        return Grid(height // unit, width // unit)

    def count_tokens(self, pixels: Pixels) -> int:
        return len(pixels["pixel_values"]) // self.config.vision_config.spatial_merge_size**2

    def marker(self, spell: Spell) -> str:
        config = self.config
        return "".join(map(spell, (config.vision_start_token_id, self.image_token_id, config.vision_end_token_id)))

    def rope_axes(self) -> np.ndarray:
        """For each pair of a head, whether it turns with time (0), the row (1) or the column (2)."""
        usual = [16, 24, 24] if self.config.model_type == "qwen2_5_vl" else [24, 20, 20]
        usual = [11, 11, 10] if self.config.model_type.startswith("qwen3_5") else usual
        sections = self.config.text_config.rope_parameters.get("mrope_section", usual)
        if self.config.model_type == "qwen2_5_vl":
            return np.repeat(np.arange(3), sections)
        pairs = np.arange(3 * max(sections))
        return np.where(pairs // 3 < np.take(sections, pairs % 3), pairs % 3, 0)


class Gemma3(VisionFamily):
    processor_class = "gemma3", "Gemma3"
    forced: ClassVar = {"do_resize": True, "do_pan_and_scan": False}

    def __init__(self, vision: VisionConfig) -> None:
        super().__init__(vision)
        self.max_block = self.config.mm_tokens_per_image

    def grid(self, height: int, width: int) -> Grid:
        return Grid(1, self.max_block)

    def count_tokens(self, pixels: Pixels) -> int:
        return self.max_block * (pixels["pixel_values"].shape[-2:] == (self.config.vision_config.image_size,) * 2)

    def placeholder(self, spell: Spell) -> str:
        return spell(self.config.boi_token_id)

    def expand(self, grid: Grid, spell: Spell) -> str:
        return f"\n\n{self.placeholder(spell)}{super().expand(grid, spell)}{spell(self.config.eoi_token_id)}\n\n"


class Gemma4(VisionFamily):
    processor_class = "gemma4", "Gemma4"
    inputs = "pixel_values", "image_position_ids"
    forced: ClassVar = {"do_resize": True}

    def __init__(self, vision: VisionConfig) -> None:
        super().__init__(vision)
        if self.config.text_config.use_bidirectional_attention == "vision":
            self.max_block = self.processor.max_soft_tokens

    def grid(self, height: int, width: int) -> Grid:
        patch, kernel = self.processor.patch_size, self.processor.pooling_kernel_size
        patches = self.processor.max_soft_tokens * kernel**2
        height, width = self.module.get_aspect_ratio_preserving_size(height, width, patch, patches, kernel)
        return Grid(height // (patch * kernel), width // (patch * kernel))

    def count_tokens(self, pixels: Pixels) -> int:
        return (
            int((pixels["image_position_ids"][..., 0] >= 0).sum()) // self.config.vision_config.pooling_kernel_size**2
        )

    def expand(self, grid: Grid, spell: Spell) -> str:
        return spell(self.config.boi_token_id) + super().expand(grid, spell) + spell(self.config.eoi_token_id)


class Mistral3(VisionFamily):
    processor_class = "pixtral", "Pixtral"
    inputs = "pixel_values", "image_sizes"
    forced: ClassVar = {"do_resize": True}

    def __init__(self, vision: VisionConfig) -> None:
        super().__init__(vision)
        self.unit = self.processor.patch_size = self.config.vision_config.patch_size * self.config.spatial_merge_size

    def grid(self, height: int, width: int) -> Grid:
        height, width = self.enlarged(height, width)
        shape_only, longest = np.broadcast_to(0, (3, height, width)), self.processor.size["longest_edge"]
        height, width = self.module.get_resize_output_image_size(shape_only, longest, self.unit, "channels_first")
        return Grid(height // self.unit, width // self.unit)

    def enlarged(self, height: int, width: int) -> tuple[int, int]:
        """transformers' model fails on an image of a single token."""
        return (2 * self.unit, 2 * self.unit) if max(height, width) <= self.unit else (height, width)

    def preprocess(self, image: Any) -> Pixels:
        return super().preprocess(image.resize(self.enlarged(image.height, image.width)[::-1]))

    def count_tokens(self, pixels: Pixels) -> int:
        return int((pixels["image_sizes"] // self.unit).prod())

    def expand(self, grid: Grid, spell: Spell) -> str:
        row, names = spell(self.image_token_id) * grid.columns, self.vision.processor
        rows = names.get("image_break_token", "[IMG_BREAK]").join([row] * grid.rows)
        return rows + names.get("image_end_token", "[IMG_END]")


FAMILIES: dict[str, Callable[[VisionConfig], VisionFamily]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "llava": Llava,
    "mistral3": Mistral3,
    "smolvlm": Idefics3,
    **dict.fromkeys(("qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), Qwen),
}


@lru_cache(maxsize=8)
def family_of(vision: VisionConfig) -> VisionFamily:
    """The first call imports transformers, which takes seconds."""
    try:
        return FAMILIES[vision.model["model_type"]](vision)
    except Exception as error:  # transformers' checks raise several kinds
        raise SetupError(
            f"The checkpoint's settings for images cannot be read: {error!r:.500}. "
            "Set language_model_only to serve text alone."
        ) from error
