import asyncio

from rayllm.api import item_store
from rayllm.api.item_store import ENTRY_BYTES, RecentItems


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setattr(item_store, "MAX_STORED_BYTES", 2 * (ENTRY_BYTES + 3))

    async def main():
        await (store := RecentItems()).put("", {"a": b"aaa", "b": b"bbb"})
        await store.get("", "a", 9)
        await store.put("", {"c": b"ccc"})
        assert await store.get("", "abc", 9) == {"a": b"aaa", "c": b"ccc"}
        assert await store.get("", "abc", 2) == {"a": b"aaa"}

    asyncio.run(main())
