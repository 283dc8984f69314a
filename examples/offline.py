"""Generates for a batch of prompts, with no server."""

from rayllm import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
for output in llm.generate(
    ["The capital of France is", "Water boils at"], SamplingParams(temperature=0, max_tokens=12)
):
    print(output.prompt + output.outputs[0].text)

(reply,) = llm.chat([{"role": "user", "content": "Is the sea wet?"}], SamplingParams(guided_choice=["Yes", "No"]))
print(reply.outputs[0].text)
