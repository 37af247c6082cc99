"""Reads the PTX of one kernel."""

from __future__ import annotations

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Instruction:
    """`ld.global.v2.b32 {a, b}, [c]` has the name "ld" and the operands (("a", "b"), "[c]")."""

    name: str
    modifiers: tuple[str, ...]
    operands: tuple
    guard: str | None
    text: str


@dataclass
class Kernel:
    name: str
    capability: int
    threads: int
    parameter_bits: dict[str, int]
    register_bits: dict[str, int] = field(default_factory=dict)
    shared: dict[str, int] = field(default_factory=dict)
    shared_bytes: int = 0
    most_dynamic_bytes: int = 48 * 1024
    labels: dict[str, int] = field(default_factory=dict)
    code: list[Instruction] = field(default_factory=list)

    def _declare(self, line: str) -> None:
        if match := re.match(r"\.reg\s+\.(?:pred|[a-z](\d+))\s+([%\w]+)(?:<(\d+)>)?$", line):
            names = [f"{match[2]}{i}" for i in range(int(match[3]))] if match[3] else [match[2]]
            self.register_bits |= dict.fromkeys(names, int(match[1] or 1))
        elif match := re.match(r"\.shared \.align (\d+) \.b8 (\S+)\[(\d+)\]", line):
            self.shared[match[2]] = self.shared_bytes + -self.shared_bytes % int(match[1])
            self.shared_bytes = self.shared[match[2]] + int(match[3])
        elif match := re.match(r"\.local .*\s(\S+)\[", line):  # For the sine of a huge angle.
            self.shared[match[1]] = 0
        elif not line.startswith(".pragma"):
            raise NotImplementedError(line)


def _instruction(line: str) -> Instruction:
    guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", line, re.DOTALL).groups()
    operands = tuple(
        tuple(re.findall(r"[^\s,{}]+", item)) if item[0] == "{" else item
        for item in re.findall(r"\{.*?\}|\[.*?\]|[^\s,]+", rest)
    )
    name, *modifiers = opcode.split(".")
    return Instruction(name, tuple(modifiers), operands, guard, line)


def parse(text: str) -> Kernel:
    head, _, body = re.sub(r"//.*|\.global \.align .*", "", text).partition("{")
    kernel = Kernel(
        re.search(r"\.entry (\w+)", head)[1],
        int(re.search(r"\.target sm_(\d+)", head)[1]),
        int(re.search(r"\.maxntid (\d+)", head)[1]),
        {name: int(bits) for bits, name in re.findall(r"\.param \.u(\d+).* (\w+)", head)},
    )
    for statement in body.split(";"):
        line = statement.lstrip("{} \t\n")
        while match := re.match(r"([$\w]+):[{}\s]*", line):
            kernel.labels[match[1]], line = len(kernel.code), line[match.end() :]
        if line.startswith("."):
            kernel._declare(line)
        elif line:
            kernel.code.append(_instruction(line))
    for name in re.findall(r"\.extern \.shared .* (\S+)\[\]", head):
        kernel.shared[name] = kernel.shared_bytes
    return kernel
