"""Trains a small EAGLE-3 head for SmolLM2-135M-Instruct on the model's own replies, and measures what it gains.

OMP_NUM_THREADS=1 python -m benchmarks.trained_head FOLDER [collect] [train] [measure]    about 20 minutes in all

It shows the engine at work with real weights. A head for serving wants thousands of times more text.
"""

import json
import random
import sys
import time
from itertools import cycle
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRotaryEmbedding, apply_rotary_pos_emb

from rayllm import LLM, SamplingParams

Sample = tuple[Tensor, Tensor, Tensor, int]  # see `collect`; the last is the prompt's length

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AUX_LAYERS = [10, 20, 29]
REPLY_TOKENS, DRAFT_VOCAB_SIZE = 128, 8192
DEPTHS = [1, 1, 1, 1, 2]  # of the drafts that each epoch trains
COMMON_TOKENS, RANDOM_TOKENS = 1536, 512  # that the loss scores, beside a reply's own
LOGIT_SCALE, LOGIT_LOSS, DROPOUT, LEARNING_RATE = 0.1, 0.3, 0.1, 1e-3
VALIDATION_REPLIES = 24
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
MORE_TOPICS = """archery, origami, calligraphy, first aid, composting, solar power, carpentry, sewing, rowing, boxing,
golf, karate, bird watching, music theory, physics, algebra, grammar, sociology, ecology, genetics, anatomy, ethics,
logic, law, nursing, dentistry, plumbing, welding, customer service, fundraising, advertising, sales, retail, insurance,
banking, taxes, real estate, logistics, recruiting, coaching, delegation, brainstorming, critical thinking, empathy,
patience, honesty, gratitude, friendship, forgiveness, curiosity, creativity, discipline, hygiene, hydration,
vaccination, weight lifting, jogging, pilates, skating, kayaking, diving, badminton, volleyball, basketball, baseball,
cricket, poker, juggling, acting, comedy, animation, film making, sculpture, embroidery, jewelry, fashion,
home repair, cleaning, laundry, dog training, horse riding, forestry, irrigation, brewing, grilling,
fermentation, food safety, tea, coffee, blogging, podcasting, journalism, proofreading, note taking, memorizing,
homework, tutoring, online learning, databases, spreadsheets, web design, version control, cloud computing, backups,
passwords, privacy, automation, electronics, telescopes, navigation, aviation, driving, car maintenance, road safety,
urban planning, democracy, diplomacy, voting, charity, museums, libraries, archaeology, mythology, linguistics, opera,
jazz, piano, guitar, drumming, meteorology, oceanography, conservation, wind energy, renting, retirement, freelancing,
remote work, moving house, babysitting, breathing, posture, minimalism, gift giving, board games"""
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


def training_prompts() -> list[str]:
    """Every task for the first topics, and two tasks for each of the others."""
    prompts = [task.format(topic) for topic in TOPICS.split() for task in TASKS]
    topics = [" ".join(topic.split()) for topic in MORE_TOPICS.split(",") for _ in range(2)]
    return prompts + [task.format(topic) for topic, task in zip(topics, cycle(TASKS))]


@torch.no_grad()
def collect(folder: Path) -> None:
    """Saves, for each reply: its tokens with the prompt's, the head's inputs, and the final hidden states."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer, samples = AutoTokenizer.from_pretrained(MODEL, padding_side="left"), []
    prompts = training_prompts()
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


def whitening(rows: Tensor) -> Tensor:
    """The symmetric matrix that evens out the rows' directions, but leaves the weakest weak."""
    variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    return directions * (variances + 0.3 * variances.median()).rsqrt() @ directions.T


class Head(nn.Module):
    """With `norm_output`, on whitened inputs. Its parameters have the names of the format."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        size = config.hidden_size

        def norm() -> nn.Module:
            return nn.RMSNorm(size, config.rms_norm_eps)

        inputs = {"q": 2 * size, "k": 2 * size, "v": 2 * size, "o": size}
        attention = nn.ModuleDict({f"{name}_proj": nn.Linear(own, size, bias=False) for name, own in inputs.items()})
        # The sampled token reaches the MLP only through attention, so each position begins by attending to itself.
        with torch.no_grad():
            attention.k_proj.weight.copy_(attention.q_proj.weight.mul_(1.5))
            attention.v_proj.weight.copy_(torch.eye(size, 2 * size))
            nn.init.orthogonal_(attention.o_proj.weight, 0.7)
        norms = {name: norm() for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
        self.midlayer = nn.ModuleDict({"self_attn": attention, "mlp": LlamaMLP(config), **norms})
        self.fc = nn.Linear(len(AUX_LAYERS) * size, size, bias=False)
        self.norm = norm()
        self.rope, self.head_size = LlamaRotaryEmbedding(config), config.head_dim

    def forward(self, aux: Tensor, embeddings: Tensor, depths: int) -> list[Tensor]:
        """Gives the hidden states of each depth. At depth d, row p drafts for position p + d + 2."""
        layer, attention, count = self.midlayer, self.midlayer.self_attn, len(embeddings) - depths
        hidden = self.fc(F.dropout(aux[:count], DROPOUT, self.training))
        keys, values, outputs = [], [], []
        for depth in range(depths):
            x = torch.cat([layer.input_layernorm(embeddings[depth + 1 :][:count]), layer.hidden_norm(hidden)], 1)
            q, k, v = (attention[f"{n}_proj"](x).view(1, count, -1, self.head_size).transpose(1, 2) for n in "qkv")
            q, k = apply_rotary_pos_emb(q, k, *self.rope(x, torch.arange(count)[None] + depth))
            keys.append(k)
            values.append(v)
            # A row sees the positions that the target has computed, and its own earlier drafts.
            seen = torch.cat([torch.ones(count, count).tril(), *[torch.eye(count)] * depth], 1).bool()
            mixed = F.scaled_dot_product_attention(q, torch.cat(keys, 2), torch.cat(values, 2), seen)
            hidden = hidden + attention.o_proj(mixed[0].transpose(0, 1).flatten(1))
            hidden = self.norm(hidden + layer.mlp(layer.post_attention_layernorm(hidden)))
            outputs.append(hidden)
        return outputs


class Trainer:
    """Distils the model's logits. The last replies, whose topics no other has, only report progress."""

    def __init__(self, samples: list[Sample]) -> None:
        self.config = config = AutoConfig.from_pretrained(MODEL)
        config.num_hidden_layers, config.intermediate_size = 1, 1024
        config.num_key_value_heads = config.num_attention_heads
        self.table = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).lm_head.weight.detach()  # tied
        centered = self.table - self.table.mean(0)
        self.embeddings = centered @ whitening(centered)
        self.lm_head = LOGIT_SCALE * self.embeddings
        self.training, self.validation = samples[:-VALIDATION_REPLIES], samples[-VALIDATION_REPLIES:]
        counts = torch.cat([tokens for tokens, *_ in self.training]).bincount(minlength=len(self.table))
        self.by_frequency = counts.argsort(descending=True, stable=True)  # then by id, which is BPE's order of merges
        self.vocabulary = self.by_frequency[:DRAFT_VOCAB_SIZE].sort().values
        some = self.by_layer(torch.cat([aux[length:] for _, aux, _, length in self.training[::5]]))
        self.whitenings = torch.stack([*map(whitening, some)])
        for _, aux, *_ in samples:
            aux.copy_((self.by_layer(aux) @ self.whitenings).transpose(0, 1).flatten(1))

    def by_layer(self, aux: Tensor) -> Tensor:
        """[layers, positions, size], as `fc_norm` leaves them."""
        size = self.config.hidden_size
        return F.rms_norm(aux.unflatten(1, (-1, size)), [size], eps=self.config.rms_norm_eps).transpose(0, 1)

    def loss(self, head: Head, sample: Sample, depths: int) -> Tensor:
        """Cross-entropy, and the squared error of the logits, which says more of each position where text is scarce."""
        tokens, aux, final, prompt_length = sample
        others = self.vocabulary[torch.randint(DRAFT_VOCAB_SIZE, [RANDOM_TOKENS])]
        ids, first = torch.cat([self.by_frequency[:COMMON_TOKENS], tokens, others]).unique(), prompt_length - 2
        wanted, rows, loss = final[first + 1 :] @ self.table[ids].T, self.lm_head[ids], torch.zeros(())
        for depth, hidden in enumerate(head(aux, self.embeddings[tokens], depths)):
            logits = hidden[first:] @ rows.T
            own = wanted[depth : depth + len(logits)]
            loss += F.cross_entropy(logits, own.softmax(1), reduction="sum") + LOGIT_LOSS * (logits - own).var(1).sum()
        return loss / REPLY_TOKENS

    @torch.no_grad()
    def agreement(self, head: Head) -> float:
        """Of the first draft with the model's own token."""
        rows, hits = self.lm_head[self.vocabulary], []
        for tokens, aux, _, length in self.validation:
            (hidden,) = head(aux, self.embeddings[tokens], 1)
            hits.append(self.vocabulary[(hidden[length - 1 : -1] @ rows.T).argmax(1)] == tokens[length + 1 :])
        return float(torch.cat(hits).float().mean())

    def fit(self) -> Head:
        torch.manual_seed(0)
        head, count = Head(self.config), len(self.training)
        optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.99), weight_decay=0.1, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer,
            LEARNING_RATE,
            len(DEPTHS) * count,
            pct_start=0.03,
            anneal_strategy="linear",
            cycle_momentum=False,
        )
        for epoch, depths in enumerate(DEPTHS):
            for sample in random.Random(epoch).sample(self.training, count):
                (self.loss(head.train(), sample, depths) / depths).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            rate, seconds = self.agreement(head.eval()), time.process_time()
            print(f"epoch {epoch}: {rate:.1%} agree in validation, after {seconds:.0f} s of CPU", flush=True)
        return head

    def save(self, head: Head, folder: Path) -> None:
        """The whitening of the inputs becomes a part of `fc`."""
        ids, ones = self.vocabulary, torch.ones(self.config.hidden_size)
        tensors = head.state_dict() | {f"fc_norm.{index}.weight": ones.clone() for index in range(len(AUX_LAYERS))}
        tensors["fc.weight"] = tensors["fc.weight"] @ torch.block_diag(*self.whitenings)
        tensors |= {"embed_tokens.weight": self.embeddings, "lm_head.weight": self.lm_head[ids]}
        save_file(tensors | {"d2t": ids - torch.arange(len(ids))}, folder / "model.safetensors")
        own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(ids), "tie_word_embeddings": False}
        own |= {"eagle_aux_hidden_state_layer_ids": AUX_LAYERS, "fc_norm": True, "norm_output": True}
        (folder / "config.json").write_text(json.dumps(self.config.to_diff_dict() | own))


def train(folder: Path) -> None:
    trainer = Trainer(torch.load(folder / "replies.samples"))
    trainer.save(trainer.fit(), folder)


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
