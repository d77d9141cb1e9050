"""A published model answers sensibly, and as transformers does. `make test-real` runs this."""

import os
import re
import subprocess

import gguf
import pytest

from harness import TIMEOUT

NAME = os.environ.get("MORAINE_REAL_MODEL")
if not NAME:
    pytest.skip("MORAINE_REAL_MODEL names no model: see `make test-real`", allow_module_level=True)

import torch  # noqa: E402
from huggingface_hub import snapshot_download  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

from oracle.check import TOP, Deviation  # noqa: E402
from oracle.generate import HEADROOM  # noqa: E402
from oracle.layout import placements  # noqa: E402
from oracle.reference import LowPrecision, continuation_logits, deviation_of, top_steps  # noqa: E402
from oracle.storage import put_back  # noqa: E402

QUESTIONS = {  # and what a sensible answer holds
    "What is the capital of France?": "paris",
    "Which planet is known as the Red Planet, and why?": "mars",
    "Write a Python function that adds two numbers.": "def ",
}
MAX_TOKENS = 48
# Where the reference's best two tokens are closer than this in log-probability, rounding may pick either.
NEAR_TIE = 0.1


@pytest.fixture(scope="module")
def folder():
    if os.path.isdir(NAME):
        return NAME
    return snapshot_download(NAME, allow_patterns=["*.json", "*.jinja", "*.safetensors"])


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module", params=["BF16", "Q8_0"])
def model(request, moraine_binary, folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / f"{request.param}.gguf"
    subprocess.run([moraine_binary, "import", folder, path, "--type", request.param], check=True)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def reference(folder, model):
    """transformers in float32, on the published weights or, where the file rounds them, on the file's."""
    network = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    network.requires_grad_(False)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(model).tensors}
    for placement in placements(network):
        tensor = tensors[placement.name]
        if tensor.tensor_type == gguf.GGMLQuantizationType.Q8_0:
            put_back(network, placement, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
    return network


def assert_same_tokens(reference, prompt, entries):
    """One pass over our own tokens gives the reference's choice after each of their prefixes."""
    tokens = [entry["id"] for entry in entries]
    logits = continuation_logits(reference, prompt, tokens)
    behind = logits.amax(-1) - logits[range(len(tokens)), tokens]
    print(f"{(behind == 0).sum()} of {len(tokens)} tokens are transformers' first choice")
    assert behind.max() < NEAR_TIE, f"token {behind.argmax()} is {behind.max():.3f} behind the best"


def assert_within_int8_rounding(reference, prompt, entries):
    """Quantised weights meet int8 activations. Those move a trained model's log-probabilities by tenths, in
    any engine, and so change some greedy tokens. The limit is set as the oracle sets its own."""
    tokens = [entry["id"] for entry in entries]
    expected = top_steps(continuation_logits(reference, prompt, tokens))
    with LowPrecision(32):
        rounding = deviation_of(reference, [{"prompt": prompt, "tokens": tokens, "top_logprobs": expected}])
    ours = Deviation()
    for step, entry in zip(expected, entries, strict=True):
        ours.add(step, [(top["id"], top["logprob"]) for top in entry["top_logprobs"]])
    print(f"mean deviation {ours.mean:.3f}; transformers with int8 activations {rounding.mean:.3f}")
    assert ours.mean <= HEADROOM * rounding.mean


def test_text_becomes_the_same_tokens(moraine_binary, model, tokenizer):
    specials = "|".join(map(re.escape, tokenizer.all_special_tokens))
    conversation = [{"role": "user", "content": "\n".join([*QUESTIONS, "It's 2024: naïve 東京 🙂"])}]
    prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    for text in filter(None, re.split(specials, prompt)):
        ids = subprocess.check_output(
            [moraine_binary, "tokenize", model], input=text.encode(), timeout=TIMEOUT
        )
        assert list(map(int, ids.split())) == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
@pytest.mark.parametrize("device", ["cpu", "emulated"])
def test_answers_as_transformers_does(serve, model, reference, tokenizer, device):
    emulated = ['--set=gpu.devices=["emulated"]', "--set=gpu.memory=1GiB", "--set=experts.vram=128MiB"]
    server = serve(model, "--set=model.context=1024", *(emulated if device == "emulated" else []))
    assert server.get("/status").json()["device"] == device
    client = server.openai_client()
    greedy = {"model": NAME, "temperature": 0, "max_tokens": MAX_TOKENS}

    for question, keyword in QUESTIONS.items():
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        chat = client.chat.completions.create(messages=messages, **greedy)
        answer = chat.choices[0].message.content
        print(f"\n[{model.stem}, {device}] {question}\n{answer}")
        assert keyword in answer.lower()
        assert chat.usage.prompt_tokens == len(prompt)

        completion = client.completions.create(prompt=prompt, logprobs=TOP, **greedy)
        [choice] = completion.choices
        # Reuse is exact to the token, and leaves only the last one to compute.
        cached = completion.usage.prompt_tokens_details.cached_tokens
        assert cached == len(prompt) - 1, "chat read other tokens than transformers' prompt"
        # That token is now summed in another order, which int8 activations can turn into another text.
        assert model.stem == "Q8_0" or choice.text.strip() == answer.strip()
        compare = assert_within_int8_rounding if model.stem == "Q8_0" else assert_same_tokens
        compare(reference, prompt, choice.logprobs.content)
