"""Tiny random multimodal checkpoints, and what transformers makes of a prompt with images."""

import base64
import io
import json
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image

from tests.checkpoints import VOCAB_SIZE, edit_config, make_model, make_tokenizer
from tests.models.cases import CASES, DELTA_NET, GEMMA4, LLAMA, MINISTRAL, MROPE, QWEN_MOE, TOWER, rope

TOKENS = ["<image>", "<boi>", "<eoi>", "[IMG_BREAK]", "[IMG_END]", "<fake_token_around_image>", "<global-img>"]
IMAGE, BOI, EOI = range(VOCAB_SIZE, VOCAB_SIZE + 3)
TEXT = {"vocab_size": VOCAB_SIZE + len(TOKENS), "max_position_embeddings": 1024, "pad_token_id": 0}
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SQUARE = TOWER | {"image_size": 16, "patch_size": 4}
QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": BOI, "vision_end_token_id": EOI}
QWEN3 = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "out_hidden_size": 128}
QWEN3 |= {"patch_size": 4, "num_position_embeddings": 16}
QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2048}}
TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 256}
GEMMA4_TOWER |= {"pooling_kernel_size": 2, "standardize": False}
GEMMA4_PIXELS = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
GEMMA4_IDS = {"image_token_id": IMAGE, "boi_token_id": BOI, "eoi_token_id": EOI}


@dataclass
class Case:
    text: dict
    tower: dict
    outer: dict
    image_processor: str
    pixels: dict
    processor: str  # transformers' package, and its class
    marker: str = "<image>"


def qwen(text, tower):
    return Case(text, tower, QWEN_IDS, "Qwen2VL", QWEN_PIXELS, "qwen3_vl.Qwen3VL", "<boi><image><eoi>")


def gemma4(text, **tower):
    return Case(text, GEMMA4_TOWER | tower, GEMMA4_IDS, "Gemma4", GEMMA4_PIXELS, "gemma4.Gemma4")


DEEP = {"num_hidden_layers": 3, "head_dim": 32}
FAMILIES = {
    "llava": Case(
        LLAMA | {"model_type": "llama"},
        SQUARE | {"model_type": "clip_vision_model", "num_hidden_layers": 2},
        {"image_token_index": IMAGE},
        "CLIP",
        {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}},
        "llava.Llava",
    ),
    "idefics3": Case(LLAMA, SQUARE, {"image_token_id": IMAGE}, "Idefics3", TILES, "idefics3.Idefics3"),
    "smolvlm": Case(LLAMA, SQUARE, {"image_token_id": IMAGE}, "SmolVLM", TILES, "smolvlm.SmolVLM"),
    "qwen2_5_vl": qwen(
        LLAMA | rope(mrope_section=[4, 6, 6]),
        {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "out_hidden_size": 128}
        | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": qwen(LLAMA | MROPE | DEEP, QWEN3 | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_vl_moe": qwen(QWEN_MOE | MROPE | {"moe_intermediate_size": 64}, QWEN3 | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": qwen(DELTA_NET | rope(mrope_section=[3, 3, 2], partial_rotary_factor=0.25), QWEN3),
    "gemma3": Case(
        CASES["gemma3_text"],
        SQUARE | {"patch_size": 2},
        {"image_token_index": IMAGE, "boi_token_index": BOI, "eoi_token_index": EOI, "mm_tokens_per_image": 16},
        "Gemma3",
        {"size": {"height": 16, "width": 16}},
        "gemma3.Gemma3",
        "<boi>",
    ),
    "gemma4": gemma4(GEMMA4 | {"use_bidirectional_attention": "vision", "num_hidden_layers": 3}),
    "gemma4-e": gemma4(
        CASES["gemma4_text-e"] | {"vocab_size_per_layer_input": TEXT["vocab_size"]}, use_clipped_linears=True
    ),
    "mistral3": Case(
        MINISTRAL | {"model_type": "ministral3"},
        SQUARE | {"model_type": "pixtral", "head_dim": 8, "image_size": 208},
        {"image_token_index": IMAGE},
        "Pixtral",
        {"size": {"longest_edge": 208}, "patch_size": 4},
        "pixtral.Pixtral",
    ),
}


class Reference:
    """Writes a checkpoint, and runs transformers on it."""

    def __init__(self, folder, name):
        self.folder, self.case = folder, FAMILIES[name]
        case, self.model_type = self.case, name.partition("-")[0]
        self.model = make_model(self.model_type, text_config=case.text | TEXT, vision_config=case.tower, **case.outer)
        self.tokenizer = make_tokenizer()
        self.tokenizer.add_tokens(TOKENS, special_tokens=True)
        self.tokenizer.chat_template = TEMPLATE.replace("MARKER", case.marker)
        self.image_processor = getattr(transformers, f"{case.image_processor}ImageProcessorPil")(**case.pixels)
        for part in self.model, self.tokenizer, self.image_processor:
            part.save_pretrained(folder)
        if name == "qwen2_5_vl":  # as it was published
            text = json.loads((folder / "config.json").read_text())["text_config"]
            rope = text.pop("rope_parameters")
            flat = {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
            edit_config(folder, drop=["text_config"], **text | flat | {"model_type": name})

    def process(self, images):
        """The pixels, and each image's text. Some of transformers' processors cannot be made without torchvision."""
        options = {"Pixtral": {"patch_size": 8}, "Idefics3": {"return_row_col_info": True}}
        options["SmolVLM"] = options["Idefics3"]
        pixels = self.image_processor(images, return_tensors="pt", **options.get(self.case.image_processor, {}))
        if self.model_type == "mistral3":  # its module cannot even be imported
            rows = [["<image>" * (width // 8)] * (height // 8) for height, width in pixels["image_sizes"].tolist()]
            return dict(pixels), ["[IMG_BREAK]".join(own) + "[IMG_END]" for own in rows]
        package, name = self.case.processor.split(".")
        kind = getattr(import_module(f"transformers.models.{package}.processing_{package}"), f"{name}Processor")
        names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
        names |= {"fake_image_token": "<fake_token_around_image>", "global_image_tag": "<global-img>"}
        names |= {"global_image_token": "<global-img>", "full_image_sequence": f"\n\n<boi>{'<image>' * 16}<eoi>\n\n"}
        sizes = {"patch_size": 4, "image_seq_len": 4, "num_additional_image_tokens": 1}
        own = SimpleNamespace(**names, **sizes, image_processor=self.image_processor)
        own.vision_feature_select_strategy = "default"
        texts = [kind.replace_image_token(own, pixels, index) for index in range(len(images))]
        counts = ("rows", "cols", "num_crops", "num_soft_tokens_per_image")
        return {key: value for key, value in pixels.items() if key not in counts}, texts

    def token_ids(self, prompt, images):
        first, *rest = prompt.split("<boi>" if self.model_type == "gemma3" else "<image>")
        texts = self.process(images)[1]
        return self.tokenizer.encode(first + "".join(text + after for text, after in zip(texts, rest, strict=True)))

    def logprobs(self, token_ids, images, prompt_length):
        """Of each token after the first."""
        ids, inputs = torch.tensor([token_ids]), self.process(images)[0]
        if self.model_type.startswith(("qwen", "gemma")):
            key = "token_type_ids" if self.model_type == "gemma3" else "mm_token_type_ids"
            inputs[key] = ((ids == IMAGE) & (torch.arange(ids.shape[1]) < prompt_length)).int()
        logits = self.model(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs).logits[0]
        return logits[:-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].numpy()


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def as_file(image, format="PNG", **options):
    with io.BytesIO() as file:
        image.save(file, format, **options)
        return file.getvalue()


def as_url(image):
    data = image if isinstance(image, bytes) else as_file(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def logprobs_of(output):
    """Of each token after the first, the prompt's and the reply's."""
    choice = output.outputs[0]
    token_ids, entries = output.prompt_token_ids[1:] + choice.token_ids, output.prompt_logprobs[1:] + choice.logprobs
    return np.array([entry[token].logprob for token, entry in zip(token_ids, entries, strict=True)])
