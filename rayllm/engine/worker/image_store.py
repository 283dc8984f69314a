"""The images that sequences hold, and the encoder cache of those that they have held. All is in host memory."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.media.decoding import decode
from rayllm.engine.media.families import VisionFamily
from rayllm.engine.models.vision_tower import VisionTower
from rayllm.engine.step import MediaItem
from rayllm.errors import RequestError

MAX_IDLE_BYTES = 1 << 30


@dataclass(slots=True)
class StoredImage:
    tensors: dict[str, Tensor]  # its pixels, until they are replaced by its "features"; or neither, if stale
    holders: int = 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class ImageStore:
    """Other threads call `load` while steps go on."""

    def __init__(self, family: VisionFamily, tower: VisionTower, dtype: torch.dtype) -> None:
        self.family = family
        self.tower = tower
        self.dtype = dtype
        self.images: dict[bytes, StoredImage] = {}  # by digest
        self.idle: OrderedDict[bytes, int] = OrderedDict()  # their bytes, least recently used first
        self.idle_bytes = 0
        self.lock = threading.Lock()

    def load(self, item: MediaItem) -> None:
        if not self.hold(item.digest):
            self.hold(item.digest, StoredImage(self.preprocess(item)))
        elif not (image := self.images[item.digest]).tensors:
            image.tensors = self.preprocess(item)

    def hold(self, digest: bytes, new: StoredImage | None = None) -> bool:
        with self.lock:
            if not (image := self.images.get(digest, new)):
                return False
            self.images[digest] = image
            image.holders += 1
            self.idle_bytes -= self.idle.pop(digest, 0)
            return True

    def drop(self, digest: bytes) -> None:
        with self.lock:
            image = self.images[digest]
            image.holders -= 1
            if image.holders:
                return
            self.idle[digest] = image.nbytes
            self.idle_bytes += image.nbytes
            while self.idle_bytes > MAX_IDLE_BYTES:
                oldest, size = self.idle.popitem(last=False)
                del self.images[oldest]
                self.idle_bytes -= size

    def forget_features(self) -> None:
        """The tower has new weights. The entries stay, since the drops of ended sequences may be yet to come."""
        with self.lock:
            for image in self.images.values():
                if "features" in image.tensors:
                    image.tensors = {}

    def preprocess(self, item: MediaItem) -> dict[str, Tensor]:
        pixels = self.family.preprocess(decode(item.data))
        if self.family.count_tokens(pixels) != item.num_tokens:
            raise RequestError("The checkpoint's image processor does not fit its vision tower.", "image")
        tensors = {name: torch.as_tensor(array) for name, array in pixels.items()}
        return {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in tensors.items()}

    def features(self, digest: bytes) -> Tensor:
        """Each image is encoded alone, so its features do not depend on the load."""
        image = self.images[digest]
        if "features" not in image.tensors:
            image.tensors = {"features": self.tower(image.tensors).to("cpu", self.dtype)}
        return image.tensors["features"]
