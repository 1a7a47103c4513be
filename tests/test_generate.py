"""examples/generate.py, run as a script on a tiny Llama that is built here."""
import json

import numpy as np
import pytest

from tinytk.kernels.attention import reference as attention_reference
from tinytk.kernels.swiglu import reference as swiglu_reference

from .support import ROOT, run_python

# isort: split
from tinygrad import Tensor, nn

WORDS = ["<unknown>", "<user>", "<assistant>", "the", "sky", "sea", "is", "was", "blue", "green", "grey", "and", "not", "very", "why", "so"]
TEMPLATE = "{% for message in messages %}<{{ message.role }}> {{ message.content }}{% endfor %}{% if add_generation_prompt %} <assistant>{% endif %}"
WIDTH, HEADS, KEY_HEADS, DIM, HIDDEN, EPSILON = 32, 2, 1, 16, 48, 1e-5
PROMPT, CHAT = "why is the sky blue", "<user> why is the sky blue <assistant>"
SEED = 47  # with which no choice is close, and the answer repeats no word


def make_weights():
    random = np.random.default_rng(SEED)
    matrices = {"self_attn.q_proj": (HEADS * DIM, WIDTH), "self_attn.k_proj": (KEY_HEADS * DIM, WIDTH),
                "self_attn.v_proj": (KEY_HEADS * DIM, WIDTH), "self_attn.o_proj": (WIDTH, HEADS * DIM),
                "mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH), "mlp.down_proj": (WIDTH, HIDDEN)}
    weights = {f"model.layers.0.{name}": random.normal(size=shape) / np.sqrt(shape[1]) for name, shape in matrices.items()}
    for name in "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm", "model.norm":
        weights[name] = 1 + random.normal(size=WIDTH) / 8
    return weights | {"model.embed_tokens": random.normal(size=(len(WORDS), WIDTH)) / 4, "lm_head": random.normal(size=(len(WORDS), WIDTH))}


def next_logits(weights, tokens):
    """In float64, without a cache."""
    def norm(x, name):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + EPSILON) * weights[name]

    def linear(x, name):
        return x @ weights[f"model.layers.0.{name}"].T

    def rotated(x):
        turns = np.exp(1j * np.arange(len(tokens))[:, None] * 1e4 ** (-np.arange(0, DIM, 2) / DIM))
        pairs = (x[..., : DIM // 2] + 1j * x[..., DIM // 2 :]) * turns
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = weights["model.embed_tokens"][tokens]
    h = norm(x, "model.layers.0.input_layernorm")
    q, k, v = (linear(h, f"self_attn.{name}_proj").reshape(1, len(tokens), -1, DIM).swapaxes(1, 2) for name in "qkv")
    attended = attention_reference.flash_attention(np, rotated(q), rotated(k), v, is_causal=True)
    x = x + linear(attended.swapaxes(1, 2).reshape(len(tokens), -1), "self_attn.o_proj")
    h = norm(x, "model.layers.0.post_attention_layernorm")
    x = x + linear(swiglu_reference.swiglu(np, linear(h, "mlp.gate_proj"), linear(h, "mlp.up_proj")), "mlp.down_proj")
    return weights["lm_head"] @ norm(x, "model.norm")[-1]


def greedy(weights, prompt, count):
    tokens = [WORDS.index(word) for word in prompt.split()]
    for _ in range(count):
        logits = next_logits(weights, tokens)
        assert np.diff(np.sort(logits))[-1] > 0.1, "rounding could decide this choice"
        tokens.append(int(logits.argmax()))
    return [WORDS[token] for token in tokens[-count:]]


def save_model(folder, weights, last_word):
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS,
              "hidden_size": WIDTH, "max_position_embeddings": 32, "rms_norm_eps": EPSILON, "eos_token_id": WORDS.index(last_word)}
    vocabulary = {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": WORDS[0]}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": vocabulary}
    for name, contents in {"config": config, "tokenizer": tokenizer, "tokenizer_config": {"chat_template": TEMPLATE}}.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    tensors = {f"{name}.weight": Tensor(x.astype(np.float32), device="NPY") for name, x in weights.items()}
    nn.state.safe_save(tensors, str(folder / "model.safetensors"))


@pytest.fixture
def generate(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return lambda *flags: run_python(ROOT / "examples/generate.py", PROMPT, "--model", tmp_path, *flags)


def test_it_answers_a_chat_up_to_the_end_token(generate, tmp_path):
    weights = make_weights()
    *answer, last_word = greedy(weights, CHAT, 6)
    assert last_word not in answer
    save_model(tmp_path, weights, last_word)
    done = generate("--tokens", 9)
    assert done.stdout == " ".join(answer) + "\n", done.stderr


def test_too_many_tokens_are_a_clear_error(generate, tmp_path):
    save_model(tmp_path, make_weights(), "so")
    done = generate("--tokens", 26)
    assert done.returncode == 1 and "error: the prompt and the new tokens come to 33, and this model takes 32" in done.stderr


@pytest.mark.parametrize("kept, flags, words", [(-9, (), "cut short"), (20, (), "cut short"), (None, ("--seed", -1), "at least 0")])
def test_cut_weights_and_a_negative_seed_are_clear_errors(generate, tmp_path, kept, flags, words):
    save_model(tmp_path, make_weights(), "so")
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    done = generate("--tokens", 2, *flags)
    assert done.returncode and words in done.stderr and "Traceback" not in done.stderr
