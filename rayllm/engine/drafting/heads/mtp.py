"""The multi-token prediction (MTP) layer that some checkpoints hold beside their own.

It reads the hidden state after the target's final norm, and passes its own on after its norm too. Where a
checkpoint has several such layers, the first makes all the drafts.
"""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.drafting.heads.model import DraftHead, normalize_each
from rayllm.engine.layers.decoder_layer import SequentialLayer
from rayllm.engine.layers.linear import Linear
from rayllm.engine.models.architecture import Architecture, MtpNames
from rayllm.engine.models.builders.decoder import DecoderBuilder
from rayllm.engine.models.decoder import Decoder
from rayllm.engine.models.specs import LayerSpec, RecurrentSpec
from rayllm.engine.ops.elementwise.norm import Norm, normalize
from rayllm.errors import SetupError


@dataclass(frozen=True)
class MtpInputs:
    norms: tuple[Norm, Norm]  # of the embedding, and of the hidden state
    projection: Linear
    attention_norm: Norm

    def project(self, aux: Tensor) -> Tensor:
        return aux

    def join(self, embeddings: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        residual = self.projection(normalize_each((embeddings, hidden), self.norms), None)
        return normalize(residual, self.attention_norm), residual


@dataclass(frozen=True)
class Mtp:
    """A `HeadDescription`."""

    checkpoint: Checkpoint
    settings: EngineConfig
    model: Architecture
    names: MtpNames
    aux_layers: tuple[int, ...] = ()

    @classmethod
    def open(cls, checkpoint: Checkpoint, target: Architecture, settings: EngineConfig) -> Self:
        if not target.mtp:
            raise SetupError(
                "The model has no MTP layer that rayllm knows. It runs those of Qwen3.5 and Qwen3-Next, and those that "
                "DeepSeek's and GLM's configs count in `num_nextn_predict_layers`. Choose another `method`."
            )
        # It is like the last layer that attends on its own.
        mixers = (one.mixer for one in reversed(target.specs) if one.source is None)
        mixer = next(one for one in mixers if not isinstance(one, RecurrentSpec))
        layer = LayerSpec(mixer, target.specs[-1].feed_forward)
        own = {"enable_lora": False, "kv_cache_dtype": "auto", "quantization_param_path": None}
        return cls(
            checkpoint, settings.model_copy(update=own), replace(target, layers=1, vary=lambda *_: layer), target.mtp
        )

    def build(self, builder: DecoderBuilder, target: Decoder) -> DraftHead:
        loader, names, size = builder.loader, self.names, self.model.hidden_size
        inventory = loader.inventory
        if not inventory.offers(f"{names.hidden_norm}.weight"):
            raise SetupError(f"The checkpoint lacks {names.hidden_norm}. Quantizing or fine-tuning often drops MTP.")
        inventory.excuse(name for name in inventory.stored_names if not name.startswith(f"{names.layer}."))
        inventory.excuse(f"{names.layer}.{copy}" for copy in ("embed_tokens", "shared_head.head"))  # of the target's
        layer = builder.layer(0, f"{names.layer}.")
        assert isinstance(layer, SequentialLayer) and layer.mixer and layer.mixer_norm
        assert target.draft_embedding and target.head
        norms = loader.norm(names.embedding_norm), loader.norm(names.hidden_norm)
        return DraftHead(
            shard=loader.shard,
            embedding=target.draft_embedding,
            inputs=MtpInputs(norms, loader.replicated(names.projection, size, 2 * size), layer.mixer_norm),
            attention=layer.mixer,
            layers=[replace(layer, mixer=None, mixer_norm=None)],
            final_norm=loader.norm(names.final_norm),
            norm_output=True,
            lm_head=target.head,
            vocab_size=self.model.vocab_size,
        )
