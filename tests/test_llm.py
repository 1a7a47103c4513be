"""python -m tinytk.llm, on a small random llama, and products with GGUF's packed weights."""
import contextlib
import os
import socket
import subprocess
import sys

import gguf
import numpy as np
import openai
import pytest
from gguf import GGMLQuantizationType as Type
from tinygrad import Tensor, Variable, nn

import tinytk as tk
from tinytk.adapter.llm import supply_missing_kernels
from tinytk.llm.__main__ import main
from tinytk.llm.hybrid import delta_layers

from .support import array, error, randn, tensor

WIDTH = 32
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTES = [*map(chr, PRINTABLE), *(chr(256 + i) for i in range(256 - len(PRINTABLE)))]  # as GPT-2 spells them
TEMPLATE = "{% for message in messages %}{{ message.role[0] }}:{{ message.content }};{% endfor %}"


def write_model(path, preset="llama3", kind=Type.Q8_0, architecture="llama"):
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    for name, value in {"block_count": 1, "context_length": 48, "embedding_length": WIDTH, "feed_forward_length": WIDTH, "head_count": 2,
                        "head_count_kv": 1, "layer_norm_rms_eps": 1e-5, "rope_freq_base": 1e4, "tokenizer_pre": preset, "chat_template": TEMPLATE,
                        "token_list": [*BYTES[:94], *BYTES[188:], "<end>"], "token_types": [1] * 162 + [3], "eos_token_id": 162}.items():
        if architecture == "llama" or name != "head_count":
            getattr(writer, f"add_{name}")(value)
    rows = {"token_embd": 163, **{f"blk.0.{name}": WIDTH for name in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down")},
            "blk.0.attn_k": WIDTH // 2, "blk.0.attn_v": WIDTH // 2}
    for name, count in rows.items():
        writer.add_tensor(f"{name}.weight", gguf.quantize(random.standard_normal((count, WIDTH), np.float32), Type.Q8_0), raw_dtype=Type.Q8_0)
    if kind != Type.Q8_0:
        writer.add_tensor("more", np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), raw_dtype=kind)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def two_turns(model, **environment):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "tinytk.llm", "--model", model, "--serve", str(port)]
    with subprocess.Popen(command, env=os.environ | {"DEV": "CPU"} | environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        try:
            assert any("listening on" in line and f"127.0.0.1:{port}" in line for line in server.stdout)
            client, messages = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)), []
            for question in ("Hello", "Why?"):
                messages.append({"role": "user", "content": question})
                chunks = client.chat.completions.create(model="any", messages=messages, max_tokens=6, stream=True)
                messages.append({"role": "assistant", "content": "".join(chunk.choices[0].delta.content or "" for chunk in chunks)})
            with pytest.raises(openai.BadRequestError, match="context is 48"):
                client.chat.completions.create(model="any", messages=[{"role": "user", "content": "long" * 20}])
            return [message["content"] for message in messages[1::2]]
        finally:
            server.kill()


@pytest.mark.sweep
def test_a_client_streams_the_chat_that_plain_tinygrad_gives(tmp_path):
    model = write_model(tmp_path / "model.gguf")
    replies = two_turns(model)
    assert all(replies) and replies == two_turns(model, TINYTK_ACCELERATE="0")


def cut(path, end):
    path.write_bytes(write_model(path).read_bytes()[:end])


BAD = {
    "missing": (lambda path: None, "cannot read model.gguf: No such file"),
    "a folder": (lambda path: path.mkdir(), "cannot read"),
    "empty": (lambda path: path.touch(), "not a GGUF file"),
    "cut in its header": (lambda path: cut(path, 300), "truncated"),
    "cut in its weights": (lambda path: cut(path, -600), "truncated"),
    "cut at its end": (lambda path: cut(path, -4), "truncated"),
    "of another type": (lambda path: write_model(path, kind=Type.Q2_K), "GGML type '10' is not supported"),
    "of another architecture": (lambda path: write_model(path, architecture="mamba"), "has no 'mamba.attention.head_count'"),
    "with another tokenizer": (lambda path: write_model(path, preset="unheard"), "tokenizer preset 'unheard'"),
    "too short for the prompt": (write_model, "the chat has 83 tokens, and the context holds 48"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_gets_one_clear_line(cpu, tmp_path, monkeypatch, name):
    make, words = BAD[name]
    make(tmp_path / "model.gguf")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["llm", "--model", "model.gguf"])
    monkeypatch.setattr("builtins.input", lambda _: "long" * 20)
    with pytest.raises(SystemExit, match=words) as stopped:
        main()
    assert "\n" not in stopped.value.code


@pytest.mark.parametrize("flags, host", [([], "127.0.0.1"), (["--host", "127.0.0.2"], "127.0.0.2")])
def test_the_server_listens_only_where_it_is_told(cpu, tmp_path, monkeypatch, flags, host):
    def refuse(server):
        raise OSError(f"asked for {server.server_address}")

    monkeypatch.setattr(sys, "argv", ["llm", "--model", str(write_model(tmp_path / "model.gguf")), "--serve", "8123", *flags])
    monkeypatch.setattr("socketserver.TCPServer.server_bind", refuse)
    monkeypatch.setattr("tinytk.llm.__main__._wrap_generate", lambda model: setattr(model, "warmup", list))
    with pytest.raises(SystemExit, match=rf"cannot listen on .*asked for \('{host}', 8123\)"):
        main()


@pytest.mark.sweep
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_hybrid_model_gives_the_logits_of_tinygrads_own_loop(cpu, per_channel):
    supply_missing_kernels()
    from tinygrad.llm.model import SSMConfig, Transformer, TransformerConfig

    def logits(chunks, hooks):
        randn.calls = 0
        layers = SSMConfig(4, 32, 2, 4, 64, kda=per_channel)
        model = Transformer(TransformerConfig(2, 32, 32, 2, 1, 1e-5, 20, 16, 1e4, 8, 16, max_context=24, ssm=layers, ssm_layers=(True, False), attn_output_gate=True))
        for name, weight in nn.state.get_state_dict(model).items():
            values = randn(*weight.shape) / 4
            weight.replace(tensor(-abs(values) if name.endswith("ssm_a") else values + (weight.ndim == 1)))
        tokens, found = Tensor([list(range(20))]).realize(), []
        with hooks(model):
            from tinygrad.llm.model import amd_custom_kernels_supported
            singly = [(i, 1) for start, count in chunks for i in range(start, start + count)]
            for start, count in chunks if amd_custom_kernels_supported("CPU") else singly:
                at = Variable("start_pos", 0, 19).bind(start)
                x = model.token_embd(tokens[:, at : at + (Variable("toks", 1, 8).bind(count) if count > 1 else 1)].contiguous()).float()
                for block in model.blk:
                    x = block(x, at)
                found.append((start + count, array(model.output(x[:, -1:]))))
        return found
    chunks = [(0, 3), (0, 6), (6, 2), (8, 1)]  # the second starts again
    want = dict(logits(chunks[1:], lambda _: contextlib.nullcontext()))
    with tk.accelerate():
        got = logits(chunks[1:] if per_channel else chunks, delta_layers)
    assert len(got) == (9 if per_channel else 4) and max(error(x, want[end]) for end, x in got) < 2e-3
