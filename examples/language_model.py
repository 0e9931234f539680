"""Downloads a language model, converts it, and reports tokens a second and perplexity before and after.

    python examples/language_model.py --weights int8
    python examples/language_model.py --model openai-community/gpt2 --weights int4 --text book.txt

It needs `pip install torch transformers`. Without --text, the perplexity is that of this project's licence.
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw

WINDOW = 256


@torch.no_grad()
def report(title, model, tokens, count):
    windows = [each for each in tokens.split(WINDOW, 1) if each.shape[1] > 1]
    loss = sum(float(model(each, labels=each).loss) * (each.shape[1] - 1) for each in windows)
    perplexity = torch.tensor(loss / sum(each.shape[1] - 1 for each in windows)).exp()
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        model.generate(
            tokens[:, :1], min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0
        ).cpu()
        seconds.append(time.perf_counter() - start)
    print(f"{title}: {count / min(seconds):.0f} tokens a second; perplexity {perplexity:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder"
    )
    parser.add_argument("--weights", choices=["int8", "int4", "fp8"], help="by default they stay as they are")
    parser.add_argument("--skip", nargs="*", default=[], help="modules to leave alone, such as lm_head")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--tokens", type=int, default=32, help="to generate")
    parser.add_argument("--budget", type=float, default=10)
    args = parser.parse_args()
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(args.model).to(args.device, dtype).eval()
    text = " ".join(args.text.read_text(encoding="utf-8-sig").split())
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids.to(
        args.device
    )
    report("Before", model, tokens, args.tokens)
    model = tw.nn.convert(model, weights=args.weights, rows=1, budget=args.budget, skip=args.skip)
    report("After", model, tokens, args.tokens)
