"""Trains a small EAGLE-3 head for SmolLM2-135M-Instruct on the model's own replies, and measures what it gains.

OMP_NUM_THREADS=1 python -m benchmarks.trained_head FOLDER [collect] [train] [measure]    about 20 minutes in all

It shows the engine at work with real weights. A head for serving wants thousands of times more text.
"""

import json
import random
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRotaryEmbedding, apply_rotary_pos_emb

from rayllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AUX_LAYERS = [10, 20, 29]
REPLY_TOKENS, DRAFT_VOCAB_SIZE, EPOCHS, DEPTH = 128, 3072, 5, 2
TASKS = [
    "Explain {} to a beginner.",
    "What are the benefits of {}?",
    "Give me some tips on {}.",
    "Why is {} important?",
    "Write a short paragraph about {}.",
    "What are common mistakes in {}?",
]
TOPICS = """gardening cooking running meditation programming photography recycling teamwork sleep reading budgeting
swimming writing painting chess hiking baking cycling investing teaching travel yoga statistics history astronomy
chemistry biology leadership marketing nutrition volunteering journaling fishing camping dancing singing drawing
parenting negotiation networking debugging testing encryption farming architecture philosophy psychology geography
economics poetry storytelling knitting woodworking skiing climbing sailing tennis football accounting design
research editing studying planning mentoring stretching walking saving interviewing translation pottery robotics"""
HELD_OUT_TOPICS = ["surfing", "geology", "public speaking", "time management", "beekeeping", "machine learning"]
OTHER_TASKS = [
    "Write a Python function that reverses a string.",
    "Tell me a story about a lost dog.",
    "Write an email that asks my manager for a day off.",
    "A train covers 120 km in 2 hours. How fast is it?",
    "Who was Napoleon?",
    "Compare cats and dogs as pets.",
]


def conversations(prompts: list[str]) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": prompt}] for prompt in prompts]


@torch.no_grad()
def collect(folder: Path) -> None:
    """Saves, for each reply: its tokens with the prompt's, the head's inputs, and the final hidden states."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer, samples = AutoTokenizer.from_pretrained(MODEL, padding_side="left"), []
    prompts = [task.format(topic) for topic in TOPICS.split() for task in TASKS]
    for start in range(0, len(prompts), 72):
        chats = conversations(prompts[start : start + 72])
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        out = model.generate(
            **inputs, max_new_tokens=REPLY_TOKENS, output_hidden_states=True, return_dict_in_generate=True
        )
        layers = [torch.cat([step[layer] for step in out.hidden_states], 1) for layer in (*AUX_LAYERS, -1)]
        width = inputs.input_ids.shape[1]
        for tokens, mask, aux, final in zip(
            out.sequences, inputs.attention_mask, torch.cat(layers[:-1], 2), layers[-1], strict=True
        ):
            own = slice(width - int(mask.sum()), width + int((tokens[width:] != tokenizer.eos_token_id).sum()))
            own = slice(own.start, min(own.stop, len(aux)))
            samples.append((tokens[own].clone(), aux[own].clone(), final[own].clone(), int(mask.sum())))
        print(f"{len(samples)} replies after {time.process_time():.0f} s of CPU", flush=True)
    torch.save(samples, folder / "replies.samples")


class Head(nn.Module):
    """With `fc_norm` and `norm_output`. Its parameters have the names of the format."""

    def __init__(self, config: LlamaConfig, lm_head: Tensor) -> None:
        super().__init__()
        size, keys = config.hidden_size, config.num_key_value_heads * config.head_dim

        def norm() -> nn.Module:
            return nn.RMSNorm(size, config.rms_norm_eps)

        shapes = {"q": (2 * size, size), "k": (2 * size, keys), "v": (2 * size, keys), "o": (size, size)}
        attention = nn.ModuleDict({f"{name}_proj": nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
        norms = {name: norm() for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
        self.midlayer = nn.ModuleDict({"self_attn": attention, "mlp": LlamaMLP(config), **norms})
        self.fc_norm = nn.ModuleList(norm() for _ in AUX_LAYERS)
        self.fc = nn.Linear(len(AUX_LAYERS) * size, size, bias=False)
        self.norm = norm()
        self.lm_head = nn.Embedding.from_pretrained(lm_head)  # the target's rows, frozen
        self.rope, self.head_size = LlamaRotaryEmbedding(config), config.head_dim

    def forward(self, aux: Tensor, embeddings: Tensor) -> list[Tensor]:
        """Gives the hidden states of each depth. At depth d, row p drafts for position p + d + 2."""
        layer, attention, count = self.midlayer, self.midlayer.self_attn, len(embeddings) - DEPTH
        parts = zip(self.fc_norm, aux[:count].chunk(len(AUX_LAYERS), 1), strict=True)
        hidden = self.fc(F.dropout(torch.cat([norm(part) for norm, part in parts], 1), 0.1, self.training))
        keys, values, outputs = [], [], []
        for depth in range(DEPTH):
            x = torch.cat([layer.input_layernorm(embeddings[depth + 1 :][:count]), layer.hidden_norm(hidden)], 1)
            q, k, v = (attention[f"{n}_proj"](x).view(1, count, -1, self.head_size).transpose(1, 2) for n in "qkv")
            q, k = apply_rotary_pos_emb(q, k, *self.rope(x, torch.arange(count)[None] + depth))
            keys.append(k)
            values.append(v)
            # A row sees the positions that the target has computed, and its own earlier drafts.
            seen = torch.cat([torch.ones(count, count).tril(), *[torch.eye(count)] * depth], 1).bool()
            mixed = F.scaled_dot_product_attention(q, torch.cat(keys, 2), torch.cat(values, 2), seen, enable_gqa=True)
            hidden = hidden + attention.o_proj(mixed[0].transpose(0, 1).flatten(1))
            hidden = self.norm(hidden + layer.mlp(layer.post_attention_layernorm(hidden)))
            outputs.append(hidden)
        return outputs


def train(folder: Path) -> None:
    torch.manual_seed(0)
    samples, config = torch.load(folder / "replies.samples"), AutoConfig.from_pretrained(MODEL)
    table = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).lm_head.weight.detach()  # tied
    counts = torch.cat([tokens for tokens, *_ in samples]).bincount(minlength=len(table))
    ids = counts.argsort(descending=True, stable=True)[:DRAFT_VOCAB_SIZE].sort().values
    config.num_hidden_layers, config.intermediate_size = 1, 1024
    head, rows = Head(config, table[ids]), table[ids]
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, EPOCHS * len(samples), pct_start=0.05, anneal_strategy="linear", cycle_momentum=False
    )
    for epoch in range(EPOCHS):
        agreed = []
        for tokens, aux, final, prompt_length in random.Random(epoch).sample(samples, len(samples)):
            first, loss = prompt_length - 2, torch.zeros(())
            wanted = (final[first + 1 :] @ rows.T).softmax(1)
            for depth, hidden in enumerate(head(aux, table[tokens])):
                logits = hidden[first:] @ rows.T
                own = slice(depth, depth + len(logits))
                loss += F.cross_entropy(logits, wanted[own], reduction="sum") / REPLY_TOKENS
                agreed.append((logits.argmax(1) == wanted[own].argmax(1)).float().mean())
            loss.backward()
            nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        rate = torch.stack(agreed).nanmean()
        print(f"epoch {epoch}: {rate:.1%} agree in training, after {time.process_time():.0f} s of CPU", flush=True)
    save_file(head.state_dict() | {"d2t": ids - torch.arange(len(ids))}, folder / "model.safetensors")
    own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(ids), "tie_word_embeddings": False}
    own |= {"eagle_aux_hidden_state_layer_ids": AUX_LAYERS, "fc_norm": True, "norm_output": True}
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | own))


def measure(folder: Path) -> None:
    """One stream at a time. The engines take turns, so that a slow spell of the machine falls on all."""
    heads = {"method": "eagle3", "model": str(folder)}
    configs = {count: heads | {"num_speculative_tokens": count} if count else None for count in (0, 1, 2, 3)}
    llms = {count: LLM(MODEL, device="cpu", speculative_config=own) for count, own in configs.items()}
    params = SamplingParams(temperature=0, max_tokens=96)
    held_out = [task.format(topic) for task, topic in zip(TASKS, HELD_OUT_TOPICS, strict=True)]
    for label, prompts in ("other topics", held_out), ("other tasks", OTHER_TASKS):
        before, seconds = {count: llm.stats() for count, llm in llms.items()}, dict.fromkeys(llms, 0.0)
        for chat in conversations(prompts):
            replies = set()
            for count, llm in llms.items():
                began = time.process_time()
                replies.add(tuple(llm.chat(chat, params, use_tqdm=False)[0].outputs[0].token_ids))
                seconds[count] += time.process_time() - began
            assert len(replies) == 1, "drafts have changed a token"
        for count, llm in llms.items():
            names = "generated_tokens", "steps", "draft_tokens", "accepted_tokens"
            tokens, steps, drafts, accepted = (llm.stats()[name] - before[count][name] for name in names)
            print(
                f"{label}, up to {count} drafts: {accepted / max(drafts, 1):.1%} accepted, "
                f"{tokens / steps:.2f} tokens a step, {tokens / seconds[count]:.1f} tokens a second of CPU time"
            )


if __name__ == "__main__":
    known = {stage.__name__: stage for stage in (collect, train, measure)}
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or known:
        known[name](Path(sys.argv[1]))
