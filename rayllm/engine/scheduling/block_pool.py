"""Cache blocks, counted and keyed by their content, on the device and in host memory."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from rayllm.engine.step import PageCopy

Key = tuple[int, bytes]  # the cache group, and the hash of the prefix


@dataclass(slots=True, eq=False)
class Block:
    pages: list[int]
    key: Key | None = None
    ref_count: int = 1


class BlockPool:
    """The pages of one tier. A block that nobody holds keeps its pages until they are needed: the prefix cache."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.available = pages  # free, or in evictable blocks
        self.free_pages = list(reversed(range(pages)))
        self.cached: dict[Key, Block] = {}
        self.evictable: OrderedDict[Block, None] = OrderedDict()  # least recently used first

    def allocate(self, pages: int) -> Block:
        while len(self.free_pages) < pages:
            self.evict()
        self.available -= pages
        taken = self.free_pages[-pages:]
        del self.free_pages[-pages:]
        return Block(taken)

    def evict(self) -> Block:
        block, _ = self.evictable.popitem(last=False)
        self.forget(block)
        self.free_pages += block.pages
        return block

    def publish(self, block: Block, key: Key) -> None:
        if self.cached.setdefault(key, block) is block:
            block.key = key

    def forget(self, block: Block) -> None:
        assert block.key
        del self.cached[block.key]
        block.key = None

    def hold(self, key: Key) -> Block:
        block = self.cached[key]
        if not block.ref_count:
            del self.evictable[block]
            self.available -= len(block.pages)
        block.ref_count += 1
        return block

    def release(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.ref_count -= 1
            if block.ref_count:
                continue
            self.available += len(block.pages)
            if block.key:
                self.evictable[block] = None
            else:
                self.free_pages += block.pages


class DevicePool(BlockPool):
    """Swaps what it evicts to a second tier in host memory."""

    def __init__(self, pages: int, host_pages: int) -> None:
        super().__init__(pages)
        self.host = BlockPool(host_pages)
        self.copies: list[PageCopy] = []  # for the next step

    def __contains__(self, key: Key) -> bool:
        return key in self.cached or key in self.host.cached

    def evict(self) -> Block:
        key = next(iter(self.evictable)).key
        block = super().evict()
        if key and key not in self.host.cached and len(block.pages) <= self.host.available:
            target = self.host.allocate(len(block.pages))
            self.host.publish(target, key)
            self.host.release([target])
            self.copies.append(PageCopy(block.pages, target.pages, to_host=True))
        return block

    def is_held(self, key: Key) -> bool:
        """Whether sharing this block takes no room."""
        return key in self.cached and self.cached[key].ref_count > 0

    def claim(self, keys: list[Key]) -> dict[Key, Block]:
        """Holds cached blocks on the device, and swaps in those that only the host has."""
        # Hold them all before any allocation can evict one.
        blocks = {key: self.hold(key) for key in keys if key in self.cached}
        sources = {key: self.host.hold(key) for key in keys if key not in blocks}
        for key, source in sources.items():
            blocks[key] = self.allocate(len(source.pages))
            self.publish(blocks[key], key)
            self.copies.append(PageCopy(source.pages, blocks[key].pages, from_host=True))
        self.host.release(sources.values())
        return blocks

    def clone(self, block: Block) -> Block:
        copy = self.allocate(len(block.pages))
        self.copies.append(PageCopy(block.pages, copy.pages))
        return copy
