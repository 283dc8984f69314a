"""Which layers, heads and rows of a model belong to one rank."""

from collections.abc import Iterable
from dataclasses import dataclass

from rayllm.engine.layers.ranks import Ranks
from rayllm.engine.models.architecture import Architecture
from rayllm.engine.rounding import round_up
from rayllm.errors import SetupError

VOCABULARY_ALIGNMENT = 64


@dataclass(frozen=True)
class Shard:
    model: Architecture
    ranks: Ranks

    def __post_init__(self) -> None:
        model, size = self.model, self.ranks.tensor.size
        if model.heads % model.kv_heads:
            raise SetupError(f"config.json has {model.heads} heads, no multiple of {model.kv_heads} KV heads.")
        if not self.splits(size):
            sizes = ", ".join(str(size) for size in range(1, model.heads + 1) if self.splits(size))
            raise SetupError(
                f"tensor_parallel_size={size} does not divide this model's {model.heads} heads, "
                f"{model.kv_heads} KV heads and feed-forward of {model.mlp_size}. Use one of: {sizes}."
            )
        if self.ranks.stages > model.layers:
            raise SetupError(
                f"pipeline_parallel_size={self.ranks.stages} is more than this model's {model.layers} layers."
            )

    def splits(self, size: int) -> bool:
        model = self.model
        shares_kv_heads = model.kv_heads % size == 0 or size % model.kv_heads == 0
        experts = (model.experts.size, model.experts.shared_size) if model.experts else ()
        return shares_kv_heads and all(count % size == 0 for count in (model.heads, model.mlp_size, *experts))

    def share(self, count: int) -> range:
        """This rank's part of `count` things. Where they are fewer than the ranks, several hold the same."""
        group = self.ranks.tensor
        start = count * group.rank // group.size
        return range(start, start + max(count // group.size, 1))

    @property
    def layers(self) -> range:
        stage, stages = self.ranks.stage, self.ranks.stages
        return range(self.model.layers * stage // stages, self.model.layers * (stage + 1) // stages)

    @property
    def heads(self) -> range:
        return self.share(self.model.heads)

    @property
    def kv_heads(self) -> range:
        return self.share(self.model.kv_heads)

    @property
    def tokens(self) -> range:
        """As many on every rank, so the last ones may lie past the vocabulary."""
        unit = VOCABULARY_ALIGNMENT * self.ranks.tensor.size
        return self.share(round_up(self.model.vocab_size, unit))


def rows_of(heads: Iterable[int], head_size: int) -> list[range]:
    """The rows of these heads, with neighbours joined so that they are read at once."""
    runs: list[range] = []
    for head in heads:
        start = head * head_size
        runs.append(range(runs.pop().start if runs and runs[-1].stop == start else start, start + head_size))
    return runs
