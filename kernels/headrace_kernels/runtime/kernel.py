"""Launching a loaded kernel, with arguments that are checked against its signature by name."""

import ctypes
import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from headrace_kernels.runtime.compiler import sources


class ByValue(NamedTuple):
    """A structure on the host, to be copied into a kernel's parameters."""

    address: int
    owner: object


Argument = torch.Tensor | ByValue | int | float | None
Grid = tuple[int, int, int]
Launcher = Callable[[Grid, int, int], None]
"""Takes the grid, the threads in a block, and the address of the arguments' addresses."""


class _Value(ctypes.Union):
    _fields_ = (("pointer", ctypes.c_void_p), ("integer", ctypes.c_int32), ("real", ctypes.c_float))


@cache
def signature(name: str) -> dict[str, str]:
    """Each parameter's name and C type, in order, as the kernel's source declares them."""
    source = sources()[f"{name}.cu"].read_text()
    declaration = re.search(rf"^(?:KERNEL\(.*\) )?{name}\(([^)]*)\)", source, re.MULTILINE)
    if declaration is None:
        raise ValueError(f"{name}.cu declares no kernel named {name}")
    parameters = (text.replace("const ", "").split() for text in declaration[1].split(","))
    return {parameter: c_type for c_type, parameter in parameters}


class Kernel:
    """Only one thread may launch it. `half` is the dtype that a `u16*` must point to."""

    def __init__(self, name: str, half: torch.dtype, launcher: Launcher) -> None:
        self._name, self._launcher = name, launcher
        self._c_types = signature(name)
        # A pointer to any other type, such as a structure, takes a tensor of any dtype.
        self._dtypes = {"u16*": half, "float*": torch.float32, "int*": torch.int32}
        self._values = [_Value() for _ in self._c_types]
        self._addresses = (ctypes.c_void_p * len(self._values))(
            *map(ctypes.addressof, self._values)
        )

    def launch(self, grid: Grid, threads: int, /, **arguments: Argument) -> None:
        """A pointer takes a tensor, or None for null."""
        if arguments.keys() != self._c_types.keys():
            missing = sorted(self._c_types.keys() - arguments.keys())
            unknown = sorted(arguments.keys() - self._c_types.keys())
            raise TypeError(f"{self._name}: missing arguments {missing}, unknown ones {unknown}")

        for index, (name, c_type) in enumerate(self._c_types.items()):
            argument, value = arguments[name], self._values[index]
            if c_type[-1] == "*" and argument is None:
                value.pointer = None
            elif c_type[-1] == "*" and isinstance(argument, torch.Tensor):
                if self._dtypes.get(c_type, argument.dtype) != argument.dtype:
                    raise self._mismatch(name, f"a tensor of {argument.dtype}")
                value.pointer = argument.data_ptr()
            elif c_type == "int" and isinstance(argument, int) and -(2**31) <= argument < 2**31:
                value.integer = argument
            elif c_type == "float" and isinstance(argument, int | float):
                value.real = argument
            elif c_type == "TENSOR_MAP" and isinstance(argument, ByValue):
                self._addresses[index] = argument.address
            else:
                found = "a tensor" if isinstance(argument, torch.Tensor) else repr(argument)
                raise self._mismatch(name, found)
        self._launcher(grid, threads, ctypes.addressof(self._addresses))

    def _mismatch(self, parameter: str, found: str) -> TypeError:
        return TypeError(f"{self._name} takes {self._c_types[parameter]} {parameter}, not {found}")
