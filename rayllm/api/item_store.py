"""Keeps the output items of recent responses, as JSON, for `item_reference`."""

from collections import OrderedDict
from collections.abc import Collection
from typing import Protocol

MAX_STORED_BYTES = 256 << 20
ENTRY_BYTES = 400  # what Python adds to an item's own


class ItemStore(Protocol):
    """An owner is the name of an API key. Nobody else can read its items."""

    async def put(self, owner: str, items: dict[str, bytes]) -> None: ...

    async def get(self, owner: str, ids: Collection[str], max_bytes: int) -> dict[str, bytes]:
        """Gives those that it has, up to the first that passes `max_bytes`."""


class RecentItems:
    """In memory. The least recently used go first."""

    def __init__(self) -> None:
        self.items: OrderedDict[tuple[str, str], bytes] = OrderedDict()
        self.num_bytes = 0

    async def put(self, owner: str, items: dict[str, bytes]) -> None:
        for item_id, item in items.items():
            self.items[owner, item_id] = item
            self.num_bytes += len(item) + ENTRY_BYTES
        while self.num_bytes > MAX_STORED_BYTES:
            self.num_bytes -= len(self.items.popitem(last=False)[1]) + ENTRY_BYTES

    async def get(self, owner: str, ids: Collection[str], max_bytes: int) -> dict[str, bytes]:
        found = {}
        for item_id in ids:
            if max_bytes >= 0 and (item := self.items.get((owner, item_id))):
                self.items.move_to_end((owner, item_id))
                found[item_id] = item
                max_bytes -= len(item)
        return found
