import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from rayllm import LLM, SamplingParams

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.slow
def test_smolvlm_says_what_transformers_says(tmp_path):
    """With one tile in place of thirteen, which take minutes on a small CPU."""
    for file in Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"])).iterdir():
        if file.name == "preprocessor_config.json":
            settings = json.loads(file.read_text()) | {"size": {"longest_edge": 512}}
            (tmp_path / file.name).write_text(json.dumps(settings))
        else:
            (tmp_path / file.name).symlink_to(file)
    image = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(image).ellipse((80, 30, 220, 170), "red")
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What colour is the circle?"}]
    messages = [{"role": "user", "content": parts}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = AutoProcessor.from_pretrained(tmp_path).apply_chat_template(messages, **options)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0].tolist()
    with LLM(tmp_path, device="cpu") as llm:
        (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    assert output.prompt_token_ids + output.outputs[0].token_ids == expected
    assert "red" in output.outputs[0].text.lower()
