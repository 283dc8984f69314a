"""Drafts from the prompt. The text is the same as without drafts, in fewer steps."""

from rayllm import LLM, SamplingParams

line = "The lighthouse keeper counted seven ships, two whales and one very lost pigeon.\n"
llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", speculative_model="ngram")
(output,) = llm.generate(line * 3, SamplingParams(temperature=0, max_tokens=32))
print(output.outputs[0].text)
print(f"{llm.stats().steps} steps, {llm.stats().draft_acceptance_rate:.0%} of the drafts accepted")
