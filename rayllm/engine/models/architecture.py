"""What a family says about a model. Fields name behaviour, and the defaults are Llama's."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from rayllm.engine.models.positions import Rope
from rayllm.engine.models.specs import AttentionSpec, ExpertStyle, LayerSpec, MlpSpec
from rayllm.engine.ops.elementwise.activation import Activation


class Wiring(Enum):
    """See `layers/decoder_layer.py`."""

    SEQUENTIAL = auto()
    PARALLEL = auto()
    POST_NORM = auto()


@dataclass(frozen=True)
class NormStyle:
    eps: float
    centered: bool = False  # LayerNorm if set, else RMSNorm
    weight: bool = True
    bias: bool = False
    weight_offset: float = 0.0


def layer_norm(eps: float, bias: bool = True) -> NormStyle:
    return NormStyle(eps, centered=True, bias=bias)


@dataclass(frozen=True)
class ClassifierStyle:
    """The head of a checkpoint for sequence classification: perhaps a dense layer, and then the logits."""

    out: str = "score"
    bias: bool = False
    dense: str | None = None
    dense_bias: bool = True
    activation: str = "Tanh"
    norm: str | None = None


@dataclass(frozen=True)
class Names:
    """Where the checkpoint keeps each part, less `.weight` and `.bias`. None for a part that is absent."""

    base: str = "model."  # a checkpoint may or may not put this before the others
    embedding: str = "embed_tokens"
    positions: str | None = None
    token_types: str | None = None
    relative_bias: str | None = None  # of attention's scores, in all layers
    embedding_norm: str | None = None
    projections: tuple[str, str] | None = None  # from the embedding to the layers, and back
    final_norm: str | None = "norm"
    head: str = "lm_head"
    layers: str = "layers"
    # Within a layer:
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, fused
    head_norms: tuple[str, str] | None = None  # of queries and keys; "{}" stands for a head's number
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one: [gate; up], or ungated
    down: str = "mlp.down_proj"
    mlp_out_norm: str | None = None
    stream_scale: str | None = None  # one number, by which the layer multiplies the residual stream at its end


@dataclass(frozen=True)
class MtpNames:
    """Where the checkpoint keeps its layer for multi-token prediction, and the parts around it."""

    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


@dataclass(frozen=True)
class Quirks:
    """How the stored tensors differ from those that the decoder multiplies by."""

    transposed: bool = False  # a layer's matrices are [inputs, outputs]
    qkv_by_group: bool = False  # the fused rows go by KV head: its queries, its key, its value
    head_norm_per_head: bool = False  # a head norm's weight is [heads, size]
    kv_heads_by_layer: tuple[int, ...] = ()  # each is repeated up to `kv_heads`
    skipped_positions: int = 0  # rows before the first position's
    skips_padding: bool = False  # the token whose id is the last skipped row's takes that row, and no position
    unit_head_rows: bool = False  # each row of the head is to be scaled to length 1
    first_mixer_unnormed: bool = False  # the embedding's norm serves it
    ignored: tuple[str, ...] = ()  # modules that take no part in modelling text


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The fields describe the usual layer. Where layers differ in more than a window, `vary` says how."""

    layers: int
    hidden_size: int
    vocab_size: int
    norm: NormStyle
    embedding_norm: NormStyle | None = None  # default: `norm`, like the next two
    out_norm: NormStyle | None = None  # of a branch's result
    final_norm: NormStyle | None = None
    wiring: Wiring = Wiring.SEQUENTIAL
    branch_scale: float = 1.0

    heads: int
    kv_heads: int
    head_size: int
    causal: bool = True  # if not, there is no cache, and a window reaches so far to either side
    qkv_bias: bool = False
    attention_out_bias: bool = False
    qkv_clip: float | None = None
    score_scale: float | None = None  # default: 1 / sqrt(head_size)
    score_cap: float = 0.0
    windows: tuple[int, ...] = ()  # for each layer; 0 where it sees everything

    rope: Rope | None = None
    window_rope: Rope | None = None  # for the layers with a window; default: `rope`
    alibi_slopes: tuple[float, ...] = ()
    learned_positions: int = 0
    token_types: int = 0

    mlp_size: int
    activation: Activation
    gated: bool = True
    mlp_bias: bool = False
    experts: ExpertStyle | None = None

    embedding_size: int | None = None  # default: hidden_size
    embedding_scale: float = 1.0
    per_layer_size: int = 0  # of the input that each layer gets from the token
    tied_head: bool = False
    head_bias: bool = False
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    classifier: ClassifierStyle = ClassifierStyle()

    names: Names = Names()
    mtp: MtpNames | None = None
    quirks: Quirks = Quirks()
    vary: Callable[[int, AttentionSpec, MlpSpec | ExpertStyle], LayerSpec] | None = None  # takes a layer's index too

    @cached_property
    def specs(self) -> tuple[LayerSpec, ...]:
        usual = [(self.attention(index), self.feed_forward(index)) for index in range(self.layers)]
        return tuple(self.vary(index, *parts) if self.vary else LayerSpec(*parts) for index, parts in enumerate(usual))

    @property
    def rope_switch(self) -> int:
        return self.rope.switch if self.rope else 0

    def attention(self, index: int) -> AttentionSpec:
        window = self.windows[index] if self.windows else 0
        return AttentionSpec(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            value_size=self.head_size,
            scale=self.score_scale or self.head_size**-0.5,
            qkv_bias=self.qkv_bias,
            out_bias=self.attention_out_bias,
            qkv_clip=self.qkv_clip,
            soft_cap=self.score_cap,
            window=window,
            rope=self.window_rope if window and self.window_rope else self.rope,
            alibi_slopes=self.alibi_slopes,
        )

    def feed_forward(self, index: int) -> MlpSpec | ExpertStyle:
        return self.experts if self.experts and index not in self.experts.plain_layers else MlpSpec(self.mlp_size)
