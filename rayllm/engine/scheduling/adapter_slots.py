"""Which LoRA adapter is in which of the device's slots."""

from rayllm.engine.scheduling.block_pool import Block, BlockPool
from rayllm.engine.step import NO_ADAPTER, Adapter, Step


class AdapterSlots:
    """A pool whose pages are the slots. An adapter that nobody uses stays until its slot is needed."""

    def __init__(self, count: int) -> None:
        self.pool = BlockPool(count)
        self.blocks: dict[int, Block] = {}  # by slot
        self.draining: Block | None = None  # takes no new sequences, so that a waiting adapter gets its slot

    def has_room(self, adapter: Adapter | None) -> bool:
        """Asking for an adapter that has no room begins to make some."""
        if adapter is None:
            return True
        if self.pool.available:
            self.draining = None
            return True
        if block := self.pool.cached.get((0, adapter.digest.encode())):
            return block is not self.draining
        self.draining = self.draining or min(self.blocks.values(), key=lambda block: block.ref_count)
        return False

    def hold(self, adapter: Adapter | None, step: Step) -> int:
        if adapter is None:
            return NO_ADAPTER
        key = 0, adapter.digest.encode()
        if key in self.pool.cached:
            return self.pool.hold(key).pages[0]
        self.pool.publish(block := self.pool.allocate(1), key)
        (slot,) = block.pages
        self.blocks[slot] = block
        step.adapters.append((slot, adapter.digest))
        return slot

    def release(self, slot: int) -> None:
        if slot != NO_ADAPTER:
            self.pool.release([self.blocks[slot]])
