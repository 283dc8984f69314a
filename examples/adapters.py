"""Trains a small adapter into adapters/pirate, and runs it in one batch with the base model. Needs peft."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from rayllm import LLM, LoRARequest, SamplingParams

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
lesson = AutoTokenizer.from_pretrained(BASE)("Good morning, ye scurvy dogs! Arr!", return_tensors="pt").input_ids
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for _ in range(10):
    optimizer.zero_grad()
    model(lesson, labels=lesson).loss.backward()
    optimizer.step()
model.save_pretrained("adapters/pirate")

llm = LLM(BASE, enable_lora=True)
adapters = [None, LoRARequest("pirate", 1, "adapters/pirate")]
for output in llm.generate(["Good morning,"] * 2, SamplingParams(temperature=0, max_tokens=8), lora_request=adapters):
    print(output.prompt + output.outputs[0].text)
