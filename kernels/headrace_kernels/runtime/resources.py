"""What a compiled kernel takes of a multiprocessor, by the assembler's own report."""

import re
from typing import NamedTuple

from headrace_kernels.runtime.compiler import Variant, assembler_report


class Resources(NamedTuple):
    registers: int  # for each thread
    stack_bytes: int  # of local memory: spilled registers, and arrays indexed at run time


def resources_of(variant: Variant, target: str) -> Resources:
    report = assembler_report(variant, target)
    (registers,) = re.findall(r"Used (\d+) registers", report)
    return Resources(int(registers), max(map(int, re.findall(r"(\d+) bytes stack frame", report))))
