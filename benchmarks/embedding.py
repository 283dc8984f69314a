"""Embeds texts of mixed lengths, beside sentence-transformers. The times include tokenizing.

    python benchmarks/embedding.py sentence-transformers/all-MiniLM-L6-v2 --texts 256
    python benchmarks/embedding.py bert-large --texts 8192

`bert-large` has BERT-large's shapes and random weights, and needs no network. `--baseline transformers` needs no
sentence-transformers: it runs the same loop of texts that are sorted by length, padded in batches, and pooled.
Both sides use the same dtype: float32 on a CPU, and float16 on a GPU.
"""

import argparse
import itertools
import string
import tempfile
import time

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel, BertTokenizer

from rayllm import LLM

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
SAMPLE = "the government of the city was important for music and school during the history of that language"
WORDS = sorted(set(SAMPLE.split()))


def make_bert_large(folder):
    fillers = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *itertools.islice(fillers, 30000)])
    BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    with torch.device(DEVICE):
        config = BertConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)
        BertModel(config).to(DTYPE).save_pretrained(folder)
    return folder


def make_texts(count, longest):
    """Log-uniform lengths, from a query's to the whole context. Each word is a token."""
    random = np.random.default_rng(0)
    lengths = np.exp(random.uniform(np.log(8), np.log(longest - 2), count)).astype(int)
    return [" ".join(random.choice(WORDS, length)) for length in lengths], int(lengths.sum()) + 2 * count


def with_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device=DEVICE, model_kwargs={"dtype": DTYPE})
    return lambda texts, batch_size: model.encode(texts, batch_size=batch_size)


def with_transformers(name):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name, dtype=DTYPE).to(DEVICE)

    @torch.inference_mode()
    def encode(texts, batch_size):
        order, vectors = np.argsort([-len(text) for text in texts]), []
        for start in range(0, len(texts), batch_size):
            batch = [texts[index] for index in order[start : start + batch_size]]
            inputs = tokenizer(batch, padding=True, return_tensors="pt").to(DEVICE)
            mask = inputs["attention_mask"][..., None]
            vectors.append(((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)).cpu())
        return torch.cat(vectors).numpy()[np.argsort(order)]

    return encode


def unit_rows(vectors):
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument(
        "--baseline", choices=["sentence-transformers", "transformers"], default="sentence-transformers"
    )
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32], help="of the baseline, whose default is 32")
    parser.add_argument("--max-num-batched-tokens", type=int)
    args = parser.parse_args()
    name = make_bert_large(scratch) if args.model == "bert-large" else args.model
    baseline = (with_transformers if args.baseline == "transformers" else with_sentence_transformers)(name)
    llm = LLM(name, dtype=DTYPE, max_num_batched_tokens=args.max_num_batched_tokens)
    texts, tokens = make_texts(args.texts, llm.llm_engine.input_processor.checkpoint.max_model_len)
    runs = {"rayllm": lambda: [output.outputs.embedding for output in llm.embed(texts, use_tqdm=False)]}
    for size in args.batch_sizes:
        runs[f"{args.baseline}, batches of {size}"] = lambda size=size: baseline(texts, size)
    seconds, vectors = dict.fromkeys(runs, np.inf), {}
    for _, (label, run) in itertools.product(range(args.passes), runs.items()):  # in turn, in case the machine drifts
        start = time.perf_counter()
        vectors[label] = run()
        seconds[label] = min(seconds[label], time.perf_counter() - start)
        print(f"{label}: {seconds[label]:.2f} s so far", flush=True)
    print(f"{args.model} on {DEVICE}: {len(texts)} texts, {tokens} tokens; the best of {args.passes} passes")
    for label, best in seconds.items():
        distance = np.abs(unit_rows(vectors[label]) - unit_rows(vectors["rayllm"])).max()
        comparison = f"; rayllm is {best / seconds['rayllm']:.2f} x, and within {distance:.1e}" * (label != "rayllm")
        print(f"{label}: {tokens / best:,.0f} tokens/s{comparison}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
