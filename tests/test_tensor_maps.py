"""The host's part of TMA, against a stand-in for the driver. On a GPU, every test of a stream uses the real one."""
import ctypes
import struct
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from tinygrad import Tensor
from tinygrad.runtime import ops_cuda
from tinygrad.runtime.autogen import cuda
from tinygrad.runtime.graph.cuda import CUDAGraph

import tinytk as tk
from tinytk.adapter import tensor_maps
from tinytk.bridge import program
from tinytk.targets.nvidia import nvrtc

from .support import F16, array, randn, rounded, running_on, tensor


@tk.kernel(runtime=(0,))
def first_rows(ker, out, x):
    with ker.fetch(x[tk.Span(0, 64)]) as tile:
        out.store(ker.load(tile).sum(0))


@pytest.fixture
def encoded():
    """The address of each map that the driver was asked for."""
    return []


@pytest.fixture
def signature(monkeypatch, encoded):
    def encode(place, kind, rank, address, extents, strides, *rest):
        encoded.append(address.value)
        ctypes.memmove(place, struct.pack("<5Q", address.value, 2**21, *extents, strides[0]), 40)
        return 0

    built, build = [], program.build
    monkeypatch.setattr(cuda, "cuTensorMapEncodeTiled", encode)
    monkeypatch.setattr(program, "build", lambda *arguments: built.append(build(*arguments)) or built[-1])
    with running_on("sim:sm_90"):
        first_rows(tk.Output((1, 64), F16), Tensor.empty(100, 64, dtype=F16))
    yield built[0].binary.as_elf(nvrtc.build(built[0].binary.source, "sm_90a")[0]).signature
    tensor_maps._encodings.clear()


def the_map(packed):
    """Its address, the word that has the flag for large tensors, its extents and its stride."""
    return struct.unpack("<5Q", bytes(packed)[-128:-88])


def test_a_launch_ends_with_its_map_at_the_compilers_offset(signature):
    packed, _ = ops_cuda.encode_args([cuda.CUdeviceptr(0x1000), cuda.CUdeviceptr(0x2000)], [100], signature)
    assert (0x210 + ctypes.sizeof(packed)) % 64 == 0  # Hopper's parameters start there
    assert (packed.v0, the_map(packed)) == (100, (0x2000, 0, 64, 100, 128))


def test_each_plain_launch_has_its_own_map(signature, monkeypatch):
    loaded, launched = object.__new__(type("Unloaded", (ops_cuda.CUDAProgram,), {"__del__": lambda self: None})), []
    vars(loaded).update(dev=SimpleNamespace(context=None), signature=signature, prg=None, smem=0)
    current, encode = [], cuda.cuTensorMapEncodeTiled
    monkeypatch.setattr(cuda, "cuCtxSetCurrent", lambda context: current.append(context) or 0)
    monkeypatch.setattr(cuda, "cuTensorMapEncodeTiled", lambda *arguments: encode(*arguments) if current else pytest.fail("no context"))
    monkeypatch.setattr(cuda, "cuLaunchKernel", lambda *_: launched.append(the_map(loaded.c_args)) or 0)
    for address, length in (0x2000, 100), (0x4000, 100), (0x4000, 7):
        current.clear()  # as on a new thread
        loaded(cuda.CUdeviceptr(0x1000), cuda.CUdeviceptr(address), vals=(length,))
    assert launched == [(0x2000, 0, 64, 100, 128), (0x4000, 0, 64, 100, 128), (0x4000, 0, 64, 7, 128)]


class Graph(CUDAGraph):
    """tinygrad's own replay, with a node for each address."""

    def __init__(self, signature, addresses, buffers, numbers):
        packed = [ops_cuda.encode_args([cuda.CUdeviceptr(0x1000), cuda.CUdeviceptr(x)], [0], signature)[0] for x in addresses]
        self.nodes, self.updatable = [(each, each, each, False) for each in packed], range(len(addresses))
        self.calls, self.vars, self.instance = [(0,)] * len(addresses), ["length"], None
        self.runtimes = [SimpleNamespace(signature=signature)] * len(addresses)
        self.uop_replace, self.var_vals_replace = [buffers] * len(addresses), dict.fromkeys(self.updatable, numbers)
        self.symbolic_dims, self.launch_dims_replace = [], {}

    def replayed(self, address=0, length=0):
        """The maps as the driver gets them."""
        sent, given = [], SimpleNamespace(buffer=SimpleNamespace(_buf=cuda.CUdeviceptr(address)))
        with mock.patch.multiple(cuda, cuGraphExecKernelNodeSetParams=lambda _, node, __: sent.append(the_map(node)) or 0, cuGraphLaunch=lambda *_: 0):
            self((given,), {"length": length})
        return sent

    def __del__(self):
        pass


def test_a_replay_follows_a_new_buffer(signature):
    graph = Graph(signature, [0x2000], buffers=[(1, 0)], numbers=[])
    assert graph.replayed(address=0x8000) == [(0x8000, 0, 64, 1, 128)]


def test_a_new_length_is_encoded_once_for_all_layers(signature, encoded):
    addresses = [0x2000, 0x7F12_3456_0000, 0x6000]
    graph = Graph(signature, addresses, buffers=[], numbers=[(0, 0)])
    for length in 5000, 5001:
        encoded.clear()
        assert graph.replayed(length=length) == [(address, 2**21, 64, length, 128) for address in addresses] and len(encoded) == 1


def test_kernels_that_differ_only_in_their_maps_are_loaded_apart(main_target):
    @tk.kernel
    def corner(ker, out, x):
        with ker.fetch(x[:64, :64]) as tile:
            out.store(ker.load(tile))

    values = [rounded(randn(64, width), F16) for width in (128, 192)]
    results = [corner(tk.Output((64, 64), F16), tensor(x, F16))[0] for x in values]
    assert all((array(got) == x[:, :64]).all() for got, x in zip(results, values, strict=True))
    if main_target.overlaps_products:
        one, other = (built.binary for kernel, built in program._built.items() if kernel[0].function.__code__.co_name == "corner" and kernel[0].target == main_target)
        assert one.source == other.source and replace(one, maps=other.maps).key != one.key
