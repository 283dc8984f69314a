"""Cache blocks, counted and keyed by their content, on the device and in host memory."""

from collections import OrderedDict
from collections.abc import Iterable

from rayllm.engine.step import Step

Key = bytes


class Pool:
    """The blocks of one tier. A free block keeps its key until it is reused: that is the cache."""

    def __init__(self, size: int) -> None:
        self.holders = [0] * size
        self.keys: list[Key | None] = [None] * size
        self.by_key: dict[Key, int] = {}
        self.free = OrderedDict.fromkeys(range(size))  # the first is the next to be reused

    def allocate(self) -> tuple[int, Key | None]:
        """Gives a block, and the key of what it held."""
        block, _ = self.free.popitem(last=False)
        self.holders[block] = 1
        evicted, self.keys[block] = self.keys[block], None
        if evicted:
            del self.by_key[evicted]
        return block, evicted

    def publish(self, block: int, key: Key) -> None:
        if self.by_key.setdefault(key, block) == block:
            self.keys[block] = key

    def hold(self, key: Key) -> int:
        block = self.by_key[key]
        self.holders[block] += 1
        self.free.pop(block, None)
        return block

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.holders[block] -= 1
            if not self.holders[block]:
                self.free[block] = None
                self.free.move_to_end(block, last=self.keys[block] is not None)


class BlockCache:
    """Both tiers. What leaves the device moves to the host, by copies that it adds to a step."""

    def __init__(self, device_blocks: int, host_blocks: int) -> None:
        self.device = Pool(device_blocks)
        self.host = Pool(host_blocks)
        # Held until the step is built: its copies run together, so none may overwrite another's block.
        self.copying: list[int] = []

    def match(self, keys: list[Key]) -> list[Key]:
        """The leading keys whose blocks are in either tier."""
        for count, key in enumerate(keys):
            if key not in self.device.by_key and key not in self.host.by_key:
                return keys[:count]
        return keys

    def count_held(self, keys: list[Key]) -> int:
        """How many of these blocks are in use on the device, so that sharing them takes no room."""
        blocks = map(self.device.by_key.get, keys)
        return sum(block is not None and self.device.holders[block] > 0 for block in blocks)

    def claim(self, keys: list[Key], step: Step) -> list[int]:
        """Holds matched blocks on the device, and fetches those that only the host has."""
        # Hold them all before any allocation can evict one.
        blocks = {key: self.device.hold(key) for key in keys if key in self.device.by_key}
        sources = {key: self.host.hold(key) for key in keys if key not in blocks}
        self.copying += sources.values()
        for key, source in sources.items():
            blocks[key] = self.allocate(step)
            self.device.publish(blocks[key], key)
            step.swap_in.append((source, blocks[key]))
        return [blocks[key] for key in keys]

    def allocate(self, step: Step) -> int:
        block, evicted = self.device.allocate()
        if evicted and self.host.free and evicted not in self.host.by_key:
            target, _ = self.host.allocate()
            self.host.publish(target, evicted)
            self.copying.append(target)
            step.swap_out.append((block, target))
        return block

    def release(self, blocks: list[int]) -> None:
        # A block is of no use without those before it, so the last ones are reused first.
        self.device.release(reversed(blocks))

    def end_step(self) -> None:
        self.host.release(self.copying)
        self.copying.clear()
