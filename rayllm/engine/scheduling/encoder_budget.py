"""Where a row with images may end. A step encodes one image, so no stream waits for more than one pass."""

from dataclasses import dataclass, field

from rayllm.engine.scheduling.sequence import RunningSequence


@dataclass(slots=True)
class EncoderBudget:
    """Of one step. The scheduler does not know what the worker has cached, so it counts every image."""

    digests: set[bytes] = field(default_factory=set)
    is_exceeded: bool = False  # a row waits for the next step, and nobody may overtake it

    def fit(self, seq: RunningSequence, end: int, bidirectional: bool, is_first_row: bool) -> int:
        """An image whose tokens all see one another is never cut, even if that takes the row past the token budget."""
        request, start = seq.sequence.request, seq.num_computed_tokens
        if is_first_row:  # one that was counted has been preempted, and a step needs a row
            self.digests.clear()
        for item in request.media:
            if item.end <= start or item.start >= end:
                continue
            if item.end > seq.encoded_until:
                if self.digests - {item.digest} and not request.offline_batch:
                    self.is_exceeded = True
                    return max(item.start, start)
                self.digests.add(item.digest)
                seq.encoded_until = item.end
            if bidirectional:
                end = max(end, item.end)
        return end
