"""Compiles kernels for this processor, keeps them on disk, and calls them."""

import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from auxfed_client.kernels.codegen import NAME, assembly
from auxfed_client.kernels.nests import Nest

_RUNNER = f"""
define void @{NAME}(ptr %table, ptr %sources, i64 %count, i64 %first, i64 %stop) {{
entry:
  %bases = alloca i64, i64 %count
  br label %client
client:
  %c = phi i64 [%first, %entry], [%c.next, %client.done]
  br label %source
source:
  %s = phi i64 [0, %client], [%s.next, %located]
  %origin.at = getelementptr [3 x i64], ptr %sources, i64 %s, i64 0
  %stride.at = getelementptr i64, ptr %origin.at, i64 1
  %picks.at = getelementptr i64, ptr %origin.at, i64 2
  %picks = load ptr, ptr %picks.at
  %in.order = icmp eq ptr %picks, null
  br i1 %in.order, label %located, label %pick
pick:
  %picked.at = getelementptr i64, ptr %picks, i64 %c
  %picked = load i64, ptr %picked.at
  br label %located
located:
  %index = phi i64 [%c, %source], [%picked, %pick]
  %origin = load i64, ptr %origin.at
  %stride = load i64, ptr %stride.at
  %shift = mul i64 %index, %stride
  %base = add i64 %origin, %shift
  %base.at = getelementptr i64, ptr %bases, i64 %s
  store i64 %base, ptr %base.at
  %s.next = add i64 %s, 1
  %more.sources = icmp ult i64 %s.next, %count
  br i1 %more.sources, label %source, label %row
row:
  %r = phi ptr [%table, %located], [%r.next, %call]
  %length = load i64, ptr %r
  %ended = icmp eq i64 %length, 0
  br i1 %ended, label %client.done, label %call
call:
  %kernel.at = getelementptr i64, ptr %r, i64 1
  %kernel = load ptr, ptr %kernel.at
  %places = getelementptr i64, ptr %r, i64 2
  call void %kernel(ptr %bases, ptr %places)
  %r.next = getelementptr i64, ptr %r, i64 %length
  br label %row
client.done:
  %c.next = add i64 %c, 1
  %more.clients = icmp ult i64 %c.next, %stop
  br i1 %more.clients, label %client, label %done
done:
  ret void
}}
"""
"""Calls each row of a table, [length, kernel, *places], for one client after another.

A source is an address, the bytes between its rows, and which row each client has, or else null.
"""

_IN_TURN = f"""
define void @{NAME}(ptr %run, ptr %table, ptr %sources, i64 %count, ptr %table.after,
                    ptr %sources.after, i64 %count.after, i64 %length, i64 %runs) {{
entry:
  br label %turn
turn:
  %n = phi i64 [0, %entry], [%n.next, %turn]
  %n.next = add i64 %n, 1
  %first = mul i64 %n, %length
  %stop = add i64 %first, %length
  call void %run(ptr %table, ptr %sources, i64 %count, i64 %first, i64 %stop)
  call void %run(ptr %table.after, ptr %sources.after, i64 %count.after, i64 %n, i64 %n.next)
  %more = icmp ult i64 %n.next, %runs
  br i1 %more, label %turn, label %done
done:
  ret void
}}
"""
"""Takes `length` clients through one table and then one through another, again and again."""


class Library:
    """The kernels that this process has loaded. They stay until it ends."""

    def __init__(self) -> None:
        import llvmlite
        from llvmlite import binding

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        self._llvm, self._lock = binding, threading.Lock()
        triple, cpu = binding.get_process_triple(), binding.get_host_cpu_name()
        features = binding.get_host_cpu_features().flatten()
        self._toolchain = f"{llvmlite.__version__} {triple} {cpu} {features}"
        self._machine = binding.Target.from_triple(triple).create_target_machine(
            cpu, features, opt=2, jit=True
        )
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), self._machine)
        self._addresses: dict[Nest, int] = {}
        pointer, number, runner = ctypes.c_void_p, ctypes.c_int64, self._load(_RUNNER)
        call = pointer, pointer, number
        self.run: Callable[..., None] = ctypes.CFUNCTYPE(None, *call, number, number)(runner)
        in_turn = ctypes.CFUNCTYPE(None, pointer, *call, *call, number, number)
        self.run_in_turn: Callable[..., None] = partial(in_turn(self._load(_IN_TURN)), runner)

    def address(self, nest: Nest) -> int:
        with self._lock:
            if nest not in self._addresses:
                self._addresses[nest] = self._load(assembly(nest))
            return self._addresses[nest]

    def load(self, text: str) -> int:
        """Returns the address of the one function in this assembly."""
        with self._lock:
            return self._load(text)

    def _load(self, text: str) -> int:
        name = "k" + xxhash.xxh3_128_hexdigest(f"{self._toolchain}\n{text}".encode())
        if not self._engine.get_function_address(name):
            usual = platformdirs.user_cache_path("auxfed") / "kernels"
            file = Path(os.environ.get("AUXFED_KERNEL_CACHE") or usual) / name
            if (code := _read(file)) is None:
                _write(file, code := self._compile(text.replace(NAME, name)))
            self._engine.add_object_file(self._llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
        return int(self._engine.get_function_address(name))

    def _compile(self, text: str) -> Any:
        module = self._llvm.parse_assembly(text)
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        return self._machine.emit_object(module)


@cache
def library() -> Library:
    return Library()


def _read(file: Path) -> bytes | None:
    """Returns the cached code, or None if it is missing or damaged.

    A file starts with the checksum of the rest, since damaged code would crash the process.
    """
    with suppress(OSError):
        content = file.read_bytes()
        if content[:16] == xxhash.xxh3_128_digest(content[16:]):
            return content[16:]
    return None


def _write(file: Path, code: bytes) -> None:
    """Caches the code if it can.

    Without a cache that can be written to, each process compiles for itself. So does one that finds
    a file half written, since its checksum fails.
    """
    with suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            file.write_bytes(xxhash.xxh3_128_digest(code) + code)
        except OSError:
            file.unlink()
