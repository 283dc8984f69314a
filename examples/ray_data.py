"""Offline batches over Ray Data, with an engine in each actor. Needs `pip install "ray[data]"`."""

import ray

from rayllm import LLM, SamplingParams


class Completer:
    def __init__(self):
        self.llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")

    def __call__(self, batch):
        params = SamplingParams(temperature=0, max_tokens=8)
        outputs = self.llm.generate(batch["prompt"].tolist(), params, use_tqdm=False)
        return {"prompt": batch["prompt"], "completion": [output.outputs[0].text for output in outputs]}


prompts = ray.data.from_items([{"prompt": f"The capital of {land} is"} for land in ("France", "Peru", "Japan")])
resources = {"num_gpus": 1} if "GPU" in ray.cluster_resources() else {"num_cpus": 1}
completions = prompts.map_batches(Completer, batch_size=1024, compute=ray.data.ActorPoolStrategy(size=1), **resources)
for row in completions.iter_rows():
    print(row["prompt"] + row["completion"])
