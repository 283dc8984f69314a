"""`item_reference`, by which a client such as Vercel's AI SDK replays the model's earlier turns."""

import asyncio
import logging

from msgspec import json

from rayllm.api.context import request_context
from rayllm.api.item_store import ItemStore
from rayllm.api.openai.responses_input import Item
from rayllm.api.wire import MAX_BODY_BYTES
from rayllm.chat.parts import Json
from rayllm.errors import EngineError
from rayllm.validation import require

logger = logging.getLogger("ray.serve.rayllm")


def owner() -> str:
    caller = request_context().caller
    return caller.name if caller else ""


async def store_items(store: ItemStore, output: list[Json]) -> None:
    try:
        await store.put(owner(), {item["id"]: json.encode(item) for item in output})
    except EngineError as error:  # the reply is still good, and a reference to it will be refused
        logger.warning("%s", error)


async def resolve_references(store: ItemStore, items: list[Item]) -> list[Item]:
    ids = [item.id for item in items if item.is_reference]
    if not ids:
        return items
    found = await store.get(owner(), set(ids), MAX_BODY_BYTES)
    size = sum(len(found.get(item_id, b"")) for item_id in ids)
    require(size <= MAX_BODY_BYTES, "input", f"may refer to at most {MAX_BODY_BYTES >> 20} MiB of items")
    lost = next((item_id for item_id in ids if item_id not in found), None)
    complaint = f"refers to {lost!r:.100}, which is not stored here. Send whole items, as with `store: false`"
    require(lost is None, "input", complaint)
    stored = await asyncio.to_thread(dict, ((key, Item.model_validate_json(item)) for key, item in found.items()))
    return [stored[item.id] if item.is_reference else item for item in items]
