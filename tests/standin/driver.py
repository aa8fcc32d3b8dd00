"""Builds and loads what stands in for CUDA's driver. It must be loaded before torch is."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

NAME = "libcuda.so.1"
devices = None
"""How many devices it reports, once it is loaded. With none, torch behaves as it would without."""


def has_real():
    with suppress(OSError):
        return bool(ctypes.CDLL(NAME))
    return False


def load():
    global devices
    if sys.platform != "linux" or "torch" in sys.modules or not shutil.which("gcc") or has_real():
        return
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, NAME), Path(__file__).with_suffix(".c")
        options = "-shared", "-fPIC", f"-Wl,-soname,{NAME}"
        subprocess.run(["gcc", *options, "-o", library, source], check=True)
        devices = ctypes.c_int.in_dll(ctypes.CDLL(library, ctypes.RTLD_GLOBAL), "standin_devices")
