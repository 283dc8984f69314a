"""Reinforcement learning with a trainer actor and a rollout actor, which teaches a model to write numbers.

python examples/rl.py [STEPS]

The trainer broadcasts its weights into the running engine after every step: over NCCL if the cluster has two GPUs
(that needs `rayllm[cuda13]` or `[cuda12]`), and else between CPUs.
"""

import sys

import ray
import torch
from transformers import AutoModelForCausalLM

from rayllm import LLM, SamplingParams
from rayllm.rl import WeightSender

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The answer is"
STEPS = int(sys.argv[1]) if sys.argv[1:] else 12
GROUP_SIZE, REPLY_TOKENS = 24, 6


def reward(text):
    return sum(map(str.isdigit, text)) / max(len(text), 1)


@ray.remote
class Rollout:
    def __init__(self, device):
        self.llm = LLM(MODEL, device=device, load_format="dummy", max_model_len=64, num_gpu_blocks_override=64)

    def update_weights(self, weights, version):
        self.llm.update_weights(weights, version)

    def generate(self, seed):
        params = SamplingParams(n=GROUP_SIZE, max_tokens=REPLY_TOKENS, ignore_eos=True, logprobs=0, seed=seed)
        return self.llm.generate(PROMPT, params, use_tqdm=False)[0]


@ray.remote
class Trainer:
    def __init__(self, device):
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=3e-5, fused=True)
        self.sender = WeightSender(self.model.state_dict(), host=ray.util.get_node_ip_address())

    def broadcast(self):
        return self.sender.broadcast_for()

    def send_weights(self):
        self.sender.send(self.model.state_dict())

    def learn(self, output):
        """One step of REINFORCE, with the group's mean as its baseline. Gives that mean, and how off-policy it was."""
        replies, device = output.outputs, self.model.device
        tokens = torch.tensor([output.prompt_token_ids + reply.token_ids for reply in replies], device=device)
        rewards = torch.tensor([reward(reply.text) for reply in replies], device=device)
        logits = self.model(tokens[:, :-1], logits_to_keep=REPLY_TOKENS).logits
        logprobs = logits.log_softmax(-1).gather(2, tokens[:, -REPLY_TOKENS:, None]).sum((1, 2))
        (-(rewards - rewards.mean()) * logprobs).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        sampled = torch.tensor([reply.cumulative_logprob for reply in replies], device=device)
        return rewards.mean().item(), (logprobs - sampled).abs().max().item()


if not ray.is_initialized():
    ray.init()
on_gpus = ray.cluster_resources().get("GPU", 0) >= 2
device, resources = ("cuda", {"num_gpus": 1}) if on_gpus else ("cpu", {"num_cpus": 1})
trainer, rollout = (actor.options(**resources).remote(device) for actor in (Trainer, Rollout))
weights = trainer.broadcast.remote()
for step in range(STEPS):
    ray.get([trainer.send_weights.remote(), rollout.update_weights.remote(weights, step)])
    output = ray.get(rollout.generate.remote(step))
    mean, gap = ray.get(trainer.learn.remote(output))
    print(f"version {output.weight_version:>2}: reward {mean:.2f}, logprob gap {gap:.0e}, {output.outputs[0].text!r}")
