"""Encodes a launch's TMA descriptors (tensor maps) with the driver, and passes them as its last parameter."""

from __future__ import annotations

import ctypes
import functools
import struct
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from tinygrad import dtypes
from tinygrad.device import TinyELF

MAP_BYTES = 128
_ELEMENT_CODES = {1: 0, 2: 1, 4: 7, 8: 4}  # by size: unsigned integers, but float32 so that the engine can add
_SWIZZLE_CODES = {0: 0, 32: 1, 64: 2, 128: 3}
_FETCH_128, _FETCH_256 = 2, 3  # the bytes that a miss in L2 brings
_SMALL_BYTES, _LARGE_FLAG = 2**17, 1 << 85
_LAYOUT = struct.Struct("<Q120s")  # the address, where PTX's tensormap.replace stores it, and the opaque rest
_MOST_ENCODINGS = 2**14
_SIZED_RECORD, _PARAMETER_BYTES = 4, 0x19  # a format and an attribute of a cubin's .nv.info


class Fields(NamedTuple):
    """Of a tensor map, with the fastest axis first."""

    offset: int  # in bytes, from the start of its buffer
    itemsize: int
    swizzle: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of every axis but the fastest
    box: tuple[int, ...]


class Described(Hashable, Protocol):
    @property
    def buffer(self) -> int: ...

    @property
    def numbers(self) -> tuple[int, ...]:
        """The positions, among a launch's numbers, of those that `fields` takes."""

    @property
    def key(self) -> bytes: ...

    def fields(self, values: tuple[int, ...]) -> Fields: ...


_encodings: dict[tuple[Described, tuple[int, ...]], tuple[int, bytes]] = {}  # each offset, and all but the address


class Signature(tuple[Any, ...]):
    """tinygrad's list of a kernel's parameters, and the tensor maps that follow those."""

    maps: Sequence[Described]
    end: int  # of the last map. The compiler chooses the padding before the first

    def write_maps(self, packed: ctypes.Structure, buffers: Sequence[Any], numbers: Sequence[int]) -> None:
        for described, place in self.places():
            values = tuple(numbers[i] for i in described.numbers)
            _write(packed, place, described, _address(buffers[described.buffer]), values)

    def places(self) -> Iterator[tuple[Described, int]]:
        return zip(self.maps, range(self.end - len(self.maps) * MAP_BYTES, self.end, MAP_BYTES), strict=True)


class _Changing(NamedTuple):
    """A map in a graph, whose buffer or numbers a replay sets. Those are named as fields of `packed`."""

    packed: ctypes.Structure
    place: int
    described: Described
    buffer: str
    numbers: tuple[str, ...]


def with_maps(parameters: tuple[Any, ...], maps: Sequence[Described], cubin: bytes) -> Signature:
    patch_launches()
    signature = Signature(parameters)
    signature.maps, signature.end = maps, parameter_bytes(cubin)
    return signature


def parameter_bytes(cubin: bytes) -> int:
    from tinygrad.runtime.support.elf import elf_loader

    (records,) = (each.content for each in elf_loader(cubin)[1] if each.name.startswith(".nv.info."))
    at = 0
    while True:
        form, attribute, value = struct.unpack_from("<BBH", records, at)
        if attribute == _PARAMETER_BYTES:
            return int(value)
        at += 4 + (value if form == _SIZED_RECORD else 0)


def _address(buffer: Any) -> int:
    return int(getattr(buffer, "value", buffer))


def _write(packed: ctypes.Structure, place: int, described: Described, address: int, numbers: tuple[int, ...]) -> None:
    """A token changes the cache's length in every layer. Those maps differ only in address, so one is encoded."""
    if (found := _encodings.get((described, numbers))) is None:
        if len(_encodings) >= _MOST_ENCODINGS:
            _encodings.clear()
        fields = described.fields(numbers)
        found = _encodings[described, numbers] = fields.offset, _LAYOUT.unpack(_encoded(fields, address))[1]
    offset, rest = found
    _LAYOUT.pack_into(packed, place, address + offset, rest)


def _changing_maps(graph: Any) -> Iterator[_Changing]:
    for node in graph.updatable:
        if not isinstance(signature := getattr(graph.runtimes[node], "signature", None), Signature):
            continue
        buffers = {position for position, _ in graph.uop_replace[node]}
        numbers = {position for position, _ in graph.var_vals_replace.get(node, ())}
        for described, place in signature.places():
            if described.buffer in buffers or numbers.intersection(described.numbers):
                names = tuple(f"v{position}" for position in described.numbers)
                yield _Changing(graph.nodes[node][2], place, described, f"f{described.buffer}", names)


def _encoded(fields: Fields, address: int) -> bytes:
    from tinygrad.runtime.autogen import cuda
    from tinygrad.runtime.ops_cuda import check

    offset, itemsize, swizzle, extents, strides, box = fields
    rank, room = len(extents), ctypes.create_string_buffer(2 * MAP_BYTES)
    has_close_neighbour = rank > 2 and min(strides[1:]) <= 128 < strides[0]  # such as the next head, for another block
    aligned = -ctypes.addressof(room) % MAP_BYTES
    check(
        cuda.cuTensorMapEncodeTiled(
            ctypes.cast(ctypes.addressof(room) + aligned, ctypes.POINTER(cuda.CUtensorMap)),
            _ELEMENT_CODES[itemsize],
            rank,
            ctypes.c_void_p(address + offset),
            (ctypes.c_uint64 * rank)(*extents),
            (ctypes.c_uint64 * rank)(*strides),
            (ctypes.c_uint32 * rank)(*box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            0,  # not interleaved
            _SWIZZLE_CODES[swizzle],
            _FETCH_256 if has_close_neighbour else _FETCH_128,
            0,  # zeros beyond the edges
        )
    )
    bits = int.from_bytes(room.raw[aligned : aligned + MAP_BYTES], "little")
    reach = sum((extent - 1) * stride for extent, stride in zip(extents, (itemsize, *strides), strict=True))
    if reach < _SMALL_BYTES:  # NVIDIA's workaround for drivers that set the flag wrongly, which faults on Blackwell
        bits &= ~_LARGE_FLAG
    return bits.to_bytes(MAP_BYTES, "little")


@functools.cache
def patch_launches() -> None:
    """Only once a kernel has maps, since importing tinygrad's CUDA runtime looks for the driver."""
    from tinygrad.runtime import ops_cuda
    from tinygrad.runtime.autogen import cuda
    from tinygrad.runtime.graph import cuda as graphs

    pack, launch = ops_cuda.encode_args, ops_cuda.CUDAProgram.__call__
    grids = graphs.CUDAGraph.updated_launch_dims
    changing: weakref.WeakKeyDictionary[Any, list[_Changing]] = weakref.WeakKeyDictionary()

    def pack_with_maps(args: Sequence[Any], vals: Sequence[int], signature: tuple[Any, ...]) -> Any:
        if not isinstance(signature, Signature):
            return pack(args, vals, signature)
        numbers = TinyELF.iter_sig(signature[len(args) :], 8 * len(args))
        used = max((offset + dtype.itemsize for offset, dtype in numbers), default=8 * len(args))
        # tinygrad makes room for numbers alone, so the maps pose as 64-bit ones.
        filler = ((None, 0, dtypes.int64, ()),) * ((signature.end - used) // 8)
        packed, extra = pack(args, [*vals, *[0] * len(filler)], signature + filler)
        signature.write_maps(packed, args, vals)
        return packed, extra

    def launch_with_maps(program: Any, *args: Any, vals: tuple[int, ...] = (), **options: Any) -> Any:
        if isinstance(program.signature, Signature) and hasattr(program, "c_args"):  # the first launch packs them
            ops_cuda.check(cuda.cuCtxSetCurrent(program.dev.context))  # a new thread has none to encode in
            program.signature.write_maps(program.c_args, args, vals)
        return launch(program, *args, vals=vals, **options)

    def grids_after_maps(graph: Any, values: dict[str, int]) -> Any:
        """A replay asks for these between setting its buffers and numbers, and handing its nodes to the driver."""
        if graph not in changing:
            changing[graph] = list(_changing_maps(graph))
        for packed, place, described, buffer, names in changing[graph]:
            numbers = tuple([getattr(packed, name) for name in names])
            _write(packed, place, described, _address(getattr(packed, buffer)), numbers)
        return grids(graph, values)

    graphs.CUDAGraph.updated_launch_dims = grids_after_maps  # type: ignore[method-assign, assignment]
    ops_cuda.encode_args = graphs.encode_args = pack_with_maps
    ops_cuda.CUDAProgram.__call__ = launch_with_maps  # type: ignore[method-assign, assignment]
