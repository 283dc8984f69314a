"""What another package needs to add a model family. `docs/models.md` shows how."""

from rayllm.engine.models.architecture import Architecture, Names, NormStyle, Quirks, Wiring
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama
from rayllm.engine.models.positions import read_rope
from rayllm.engine.models.specs import AttentionSpec, ExpertStyle, LayerSpec, MlpSpec

__all__ = [
    "Architecture",
    "AttentionSpec",
    "Config",
    "ExpertStyle",
    "LayerSpec",
    "MlpSpec",
    "Names",
    "NormStyle",
    "Quirks",
    "Wiring",
    "llama",
    "read_rope",
]
