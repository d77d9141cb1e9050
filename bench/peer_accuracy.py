#!/usr/bin/env python3
"""Compare servers' log-probabilities on one GGUF file with transformers', in float32.

transformers answers some questions greedily from the published weights. Each server is then led through
those answers a token at a time, and its error is the oracle's: the mean difference of the five likeliest
tokens' log-probabilities. It is given against the published weights, where it includes what quantising
cost, and against the file's own, where it is the engine's alone. Needs requirements-torch.txt.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))

from oracle.check import Deviation, Step, complete, request, serve
from oracle.layout import placements
from oracle.reference import continuation_logits, top_steps
from oracle.storage import put_back

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that tells whether a number is prime.",
    "Summarise the causes of the First World War.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Show your work.",
    "Erkläre kurz, wie ein Kühlschrank funktioniert.",
    "Write the opening of a story about a lighthouse keeper.",
    "What does a hash table do, and when is it slow?",
    "Give me a recipe for lentil soup.",
    "Traduis en français : The meeting has been moved to Thursday morning, because the room was taken.",
    "List three differences between TCP and UDP.",
    "How do vaccines work?",
    "Write an SQL query for each customer's most recent order.",
]
TIMEOUT = 600
Answer = tuple[list[int], list[int]]  # the prompt and the reply


def references(published: str, model: Path, length: int) -> tuple[list[Answer], dict[str, list[list[Step]]]]:
    tokenizer = AutoTokenizer.from_pretrained(published)
    network = AutoModelForCausalLM.from_pretrained(
        published, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).requires_grad_(False)
    answers = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        whole = network.generate(torch.tensor([prompt]), max_new_tokens=length, do_sample=False)
        answers.append((prompt, whole[0, len(prompt) :].tolist()))

    def predictions() -> list[list[Step]]:
        return [top_steps(continuation_logits(network, *answer)) for answer in answers]

    expected = {"published": predictions()}
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(model).tensors}
    for placement in placements(network):
        tensor = tensors[placement.name]
        put_back(network, placement, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
    return answers, expected | {"file's": predictions()}


def mean_error(expected: list[Step], observed: list[Step]) -> float:
    deviation = Deviation()
    for want, got in zip(expected, observed, strict=True):
        deviation.add(want, got)
    return deviation.mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("published", help="the Hugging Face repository or folder that the file was made from")
    parser.add_argument("model", type=Path)
    parser.add_argument("servers", nargs="+", help="commands with {model} and {port}; the first is the peer")
    parser.add_argument("--tokens", type=int, default=32, help="of each answer")
    args = parser.parse_args()

    answers, expected = references(args.published, args.model, args.tokens)
    print(f"{sum(len(reply) for _, reply in answers)} tokens in {len(answers)} answers")
    peer: dict[str, list[float]] = {}
    for command in args.servers:
        with serve(command, args.model, TIMEOUT) as port:
            observed = [
                [complete(port, prompt + reply[:at], 1, TIMEOUT)[0][1] for at in range(len(reply))]
                for prompt, reply in answers
            ]
            status, body = request(port, "/status", None, TIMEOUT)
        print(f"\n{command}")
        if status == 200:
            print(f"  experts: {json.loads(body)['experts']}")
        for weights, right in expected.items():
            errors = list(map(mean_error, right, observed))
            gaps = [
                own - theirs for own, theirs in zip(errors, peer.setdefault(weights, errors), strict=True)
            ]
            print(
                f"  against the {weights} weights: {statistics.mean(errors):.4f}; less the peer's: "
                f"{statistics.mean(gaps):+.4f} ± {statistics.stdev(gaps) / len(gaps) ** 0.5:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
