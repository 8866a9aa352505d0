"""Runs the CUDA sources on a CPU, compiled by g++ with a stand-in for their PTX."""

import ctypes
import shutil
import subprocess
from pathlib import Path

from headrace_kernels.runtime import Gpu
from headrace_kernels.runtime.compiler import sources

ENTRY = """
extern "C" bool launch(const unsigned* grid, int threads, void** arguments) {{
  return fibers::run({name}, grid, threads, arguments);
}}
"""
FLAGS = "-std=c++17 -O1 -march=native -w -shared -fPIC -fno-strict-aliasing -U_FORTIFY_SOURCE"


class EmulatedGpu(Gpu):
    def __init__(self, folder):
        super().__init__(capability=90, multiprocessors=16)
        self.folder = folder
        for path in sources().values():
            shutil.copy(path, folder)
        shutil.copytree(Path(__file__).parent, folder, dirs_exist_ok=True)

    def _code(self, variant):
        return b""  # g++ compiles each when it is loaded

    def _load(self, variant):
        library = self.folder / f"{len(self._kernels)}.so"
        subprocess.run(
            # Without unique symbols, variants would share the statics of inline functions.
            ["g++", *FLAGS.split(), "-fno-gnu-unique", "-o", library, "-x", "c++", "-"],
            input=variant.source + ENTRY.format(name=variant.name),
            text=True,
            cwd=self.folder,
            check=True,
        )
        entry = ctypes.CDLL(str(library)).launch
        entry.restype = ctypes.c_bool

        def launch(grid, threads, arguments):
            finished = entry((ctypes.c_uint * 3)(*grid), threads, ctypes.c_void_p(arguments))
            assert finished, f"threads of {variant.name} wait for each other forever"

        return launch
