"""A reply as numbered blocks that open, grow and close, which is how two dialects stream it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Protocol

from rayllm.api.chat_reply import ChatReply
from rayllm.chat.parts import Part, continues
from rayllm.engine.request import Delta


class BlockEvents(Protocol):
    """Each method gives the bytes of its events."""

    def begin(self) -> bytes: ...

    def open(self, index: int, block: Part) -> bytes: ...

    def grow(self, index: int, part: Part) -> bytes: ...

    def close(self, index: int, block: Part, last: Delta | None) -> bytes:
        """`last` comes with the block that ends the reply."""

    def end(self, blocks: list[Part], last: Delta) -> bytes: ...


async def stream_blocks(reply: ChatReply, events: BlockEvents) -> AsyncGenerator[bytes, None]:
    blocks: list[Part] = []
    texts: list[str] = []  # of the open block

    def close(last: Delta | None = None) -> bytes:
        if not blocks:
            return b""
        blocks[-1].text = "".join(texts)
        texts.clear()
        return events.close(len(blocks) - 1, blocks[-1], last)

    begun = False
    async with aclosing(reply.deltas()) as batches:
        async for (delta,) in batches:
            out = [] if begun else [events.begin()]
            begun = True
            for part in reply.read(delta):
                if not (blocks and continues(blocks[-1], part)):
                    out.append(close())
                    blocks.append(replace(part, text=""))
                    out.append(events.open(len(blocks) - 1, blocks[-1]))
                texts.append(part.text)
                out.append(events.grow(len(blocks) - 1, part))
            if out:
                yield b"".join(out)
    yield close(delta) + events.end(blocks, delta)
