"""Keeps the weights and the cache in regions of their own, whose memory an engine gives back while it sleeps."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from rayllm.engine.models.decoder import Decoder
from rayllm.engine.models.parts import leaves
from rayllm.engine.rounding import round_up
from rayllm.engine.worker.virtual_memory import Region

REGION_BYTES = 512 << 20  # at least; about so much is held twice while the weights move in
ALIGNMENT = 512  # as in torch's allocator
PIECE_BYTES = 128 << 20  # torch rounds pinned memory up to a power of two
PINNING_THREADS = 8


class DeviceMemory:
    """On a CPU there is nothing to give back."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_gpu = device.type == "cuda"
        self.regions: dict[str, list[Region]] = {"weights": [], "kv_cache": []}
        self.backups: list[tuple[Tensor, Tensor]] = []  # pieces of the weights, each with its place on the host
        self.is_offloaded = False

    def adopt_weights(self, model: Decoder) -> None:
        """Moves its tensors into regions. Call this before anyone takes a view of one."""
        views: dict[int, dict[int, Tensor]] = {}  # by the address of their storage, and then by their id
        for _, tensor, _ in leaves(model) if self.is_gpu else ():
            if isinstance(tensor, Tensor) and tensor.device == self.device and tensor.numel():
                views.setdefault(tensor.untyped_storage().data_ptr(), {})[id(tensor)] = tensor
        storages: list[list[Tensor]] = []
        nbytes = 0
        for number, own in enumerate(views.values(), 1):
            storages.append([*own.values()])
            nbytes += storages[-1][0].untyped_storage().nbytes()
            if nbytes >= REGION_BYTES or number == len(views):
                self.move(storages)
                storages, nbytes = [], 0
        torch.cuda.empty_cache()

    def move(self, storages: list[list[Tensor]]) -> None:
        sizes = (round_up(views[0].untyped_storage().nbytes(), ALIGNMENT) for views in storages)
        *starts, total = accumulate(sizes, initial=0)
        torch.cuda.empty_cache()
        self.regions["weights"].append(region := Region(total, self.device))
        octets = region.tensor()
        for start, views in zip(starts, storages, strict=True):
            old = octets.new_empty(0).set_(views[0].untyped_storage())
            octets[start : start + len(old)].copy_(old)
            for view in views:
                offset = start // view.itemsize + view.storage_offset()
                view.set_(octets.untyped_storage(), offset, view.shape, view.stride())

    def allocate_cache(self, nbytes: int) -> Tensor:
        """It takes the place of any earlier one."""
        if not (self.is_gpu and nbytes):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        self.regions["kv_cache"] = [region := Region(nbytes, self.device)]
        return region.tensor()[:nbytes]

    def pin_host_memory(self) -> None:
        """Room for the weights. Pinning takes many times as long as copying, so it is done once."""
        if self.backups or not self.is_gpu:
            return
        pieces = [piece for region in self.regions["weights"] for piece in region.tensor().split(PIECE_BYTES)]
        with ThreadPoolExecutor(PINNING_THREADS, initializer=partial(torch.cuda.set_device, self.device)) as pool:
            buffers = pool.map(lambda piece: torch.empty(len(piece), dtype=torch.uint8, pin_memory=True), pieces)
            self.backups = [*zip(pieces, buffers, strict=True)]

    def sleep(self, keeps_weights: bool) -> None:
        if not self.is_gpu:
            return
        if keeps_weights and not self.is_offloaded:
            self.pin_host_memory()
            for piece, backup in self.backups:
                backup.copy_(piece, non_blocking=True)
        self.is_offloaded = keeps_weights
        torch.cuda.synchronize(self.device)
        for region in (*self.regions["weights"], *self.regions["kv_cache"]):
            region.unmap()
        torch.cuda.empty_cache()

    def wake_up(self, tag: str) -> None:
        if not self.is_gpu:
            return
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # of a trainer in this process
        for region in self.regions[tag]:
            region.map()
        if tag == "weights" and self.is_offloaded:
            for piece, backup in self.backups:
                piece.copy_(backup, non_blocking=True)
            torch.cuda.synchronize(self.device)
            self.is_offloaded = False
