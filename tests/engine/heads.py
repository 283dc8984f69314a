"""Tiny random draft heads, saved as they are published, and each format's definition in transformers' modules."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from tests.checkpoints import LLAMA_SIZES, SIZES, VOCAB_SIZE, edit_config, make_checkpoint, make_model
from tests.models.cases import CASES, rope
from tests.references import model_of

SIZE = SIZES["hidden_size"]
AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


def randomized(modules):
    generator = torch.Generator().manual_seed(5)
    modules = nn.ModuleDict(modules).requires_grad_(False)
    for weight in modules.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_(noise * weight.shape[1] ** -0.5 if weight.dim() > 1 else 1 + 0.3 * noise)
    return modules


class Reference:
    @torch.inference_mode()
    def logits(self, tokens, num_computed):
        """Of the draft after these tokens, of which the target has computed so many."""
        tokens = torch.tensor([tokens])
        hidden = self.from_target(tokens[:, :num_computed])
        for end in range(num_computed + 1, tokens.shape[1] + 1):
            passed_on, logits = self.forward(tokens[:, 1:end], hidden)
            hidden = torch.cat([hidden, passed_on[:, -1:]], 1)
        return logits[0, -1]


@dataclass
class Eagle3(Reference):
    """`layers` are those whose inputs it reads. `options` are keys of its config."""

    target: nn.Module
    layers: list[int]
    options: dict
    model_type: str = "llama"
    depth: int = 1
    window: int = 0
    size: int = SIZE

    def __post_init__(self):
        settings = LLAMA_SIZES | rope() | {"num_hidden_layers": self.depth, "hidden_size": self.size, "head_dim": 64}
        self.body = make_model(self.model_type, 3, **settings).model
        self.vocab_size = self.options.get("draft_vocab_size", VOCAB_SIZE)
        self.ids = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))[: self.vocab_size].sort()[0]
        first, wide, eps = self.body.layers[0], len(self.layers) * SIZE, self.body.config.rms_norm_eps
        inputs = {
            name: nn.Linear(2 * self.size, getattr(first.self_attn, name).out_features, bias=False)
            for name in ("q_proj", "k_proj", "v_proj")
        }
        own = {"fc": nn.Linear(wide, self.size, bias=False), "lm_head": nn.Linear(self.size, self.vocab_size, False)}
        if self.options.get("norm_before_fc"):
            own["input_norm"] = nn.RMSNorm(wide, eps)
        if self.options.get("fc_norm"):
            own["fc_norm"] = nn.ModuleList(nn.RMSNorm(SIZE, eps) for _ in self.layers)
        first.hidden_norm = nn.RMSNorm(self.size, eps)
        randomized(inputs | own | {"hidden_norm": first.hidden_norm})
        for name, module in inputs.items():
            setattr(first.self_attn, name, module)
        self.own = nn.ModuleDict(own)
        self.has_embedding = self.size != SIZE
        if not self.has_embedding:
            self.body.embed_tokens = self.target.get_input_embeddings()

    def save(self, folder, speculators=False):
        tensors = self.body.state_dict() | self.own.state_dict()
        tensors |= {
            "d2t": self.ids - torch.arange(self.vocab_size),
            "t2d": torch.isin(torch.arange(VOCAB_SIZE), self.ids),
        }
        config = self.body.config.to_diff_dict()
        if self.window:
            config |= {"sliding_window": self.window, "layer_types": ["sliding_attention"] * self.depth}
        if speculators:
            config = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
            config |= {"embed_requires_grad": self.has_embedding}
        else:
            config |= {"architectures": ["LlamaForCausalLMEagle3"]}
            tensors = {name.replace("layers.0.", "midlayer."): one for name, one in tensors.items()}
            if not self.has_embedding:
                del tensors["embed_tokens.weight"]
        (folder / "config.json").write_text(json.dumps(config | self.options))
        save_file(tensors, folder / "model.safetensors")
        return {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 3}

    def from_target(self, tokens):
        streams = []
        with self.target.model.norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])):
            streams[:0] = self.target(tokens, output_hidden_states=True, use_cache=False).hidden_states[:-1]
        parts = [streams[layer] for layer in self.layers]
        if "fc_norm" in self.own:
            parts = [norm(part) for norm, part in zip(self.own.fc_norm, parts, strict=True)]
        joined = torch.cat(parts, -1)
        return self.own.fc(self.own.input_norm(joined) if "input_norm" in self.own else joined)

    def forward(self, tokens, hidden):
        (first, *later), positions = self.body.layers, torch.arange(tokens.shape[1])
        distance = positions[:, None] - positions
        mask = torch.where((distance >= 0) & (distance < (self.window or len(positions))), 0, -torch.inf)[None, None]
        given = {"position_embeddings": self.body.rotary_emb(hidden, positions[None]), "attention_mask": mask}
        normed = first.hidden_norm(hidden)
        x = torch.cat([first.input_layernorm(self.body.embed_tokens(tokens)), normed], -1)
        x = first.self_attn(x, **given)[0] + (normed if self.options.get("norm_before_residual") else hidden)
        x = x + first.mlp(first.post_attention_layernorm(x))
        for layer in later:
            x = layer(x, **given)
        logits = torch.full((*tokens.shape, VOCAB_SIZE), -torch.inf)
        logits[..., self.ids] = self.own.lm_head(self.body.norm(x))
        return self.body.norm(x) if self.options.get("norm_output") else x, logits


class Mtp(Reference):
    """Writes a model with an MTP layer, which is a model of one layer behind a projection."""

    def __init__(self, folder, family):
        settings, self.is_qwen = CASES[family], family.startswith("qwen")
        make_checkpoint(folder, family, **settings)
        self.target = model_of(folder)
        one_layer = {"num_hidden_layers": 1}
        one_layer |= {"layer_types": ["full_attention"]} if self.is_qwen else {"first_k_dense_replace": 0}
        one_layer |= {"indexer_types": ["full"]} if "indexer_types" in settings else {}
        body = make_model(family, 3, **settings | one_layer)
        body.save_pretrained(folder / "layer")
        self.body, layer = body.model, f"model.layers.{self.target.config.num_hidden_layers}."
        norms = {name: nn.RMSNorm(SIZE) for name in ("enorm", "hnorm")}
        self.own = randomized(norms | {"eh_proj": nn.Linear(2 * SIZE, SIZE, bias=False)})
        if self.is_qwen:
            names = {"model.layers.0.": "mtp.layers.0.", "model.norm.": "mtp.norm.", "eh_proj.": "mtp.fc."}
            names |= {"enorm.": "mtp.pre_fc_norm_embedding.", "hnorm.": "mtp.pre_fc_norm_hidden."}
        else:
            names = {"model.layers.0.": layer, "model.norm.": f"{layer}shared_head.norm."}
            names |= {f"{name}.": f"{layer}{name}." for name in self.own}
            names |= {"model.embed_tokens.": f"{layer}embed_tokens.", "lm_head.": f"{layer}shared_head.head."}
            edit_config(folder, num_nextn_predict_layers=1)
        tensors = load_file(folder / "layer" / "model.safetensors") | self.own.state_dict()
        renamed = {
            new + name.removeprefix(old): tensor
            for name, tensor in tensors.items()
            for old, new in names.items()
            if name.startswith(old)
        }
        save_file(load_file(folder / "model.safetensors") | renamed, folder / "both.safetensors")
        (folder / "both.safetensors").replace(folder / "model.safetensors")

    def from_target(self, tokens):
        return self.target.model(tokens, use_cache=False).last_hidden_state

    def forward(self, tokens, hidden):
        parts = {"enorm": self.target.get_input_embeddings()(tokens), "hnorm": hidden}
        eps = self.body.config.rms_norm_eps
        normed = [F.rms_norm(x, [SIZE], self.own[name].weight + self.is_qwen, eps) for name, x in parts.items()]
        x = self.body(inputs_embeds=self.own.eh_proj(torch.cat(normed, -1)), use_cache=False).last_hidden_state
        return x, self.target.lm_head(x)
