"""One launch. Each register is an array over all threads, and those at one instruction run it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .instructions import INSTRUCTIONS, WARP, dtype_of
from .memory import FaultError, GlobalMemory, SharedMemory, require
from .ptx import Instruction, Kernel

_DONE = 2**30


class Grid:
    def __init__(
        self,
        kernel: Kernel,
        blocks: int,
        shared_bytes: int,
        arguments: Sequence[int],
        memory: GlobalMemory,
    ) -> None:
        self.kernel, self.memory = kernel, memory
        self.arguments = dict(zip(kernel.parameter_bits, arguments, strict=True))
        self.shared = SharedMemory(blocks, kernel.threads, kernel.shared_bytes + shared_bytes)
        self.count = blocks * kernel.threads
        block, thread = np.divmod(np.arange(self.count, dtype=np.uint32), kernel.threads)
        self._registers = {"%ctaid.x": block, "%tid.x": thread}
        self._everyone = self.active = np.ones(self.count, bool)
        self.unfenced = np.zeros(self.count, bool)  # Who has stored since their last fence.
        self._groups = {"bar": kernel.threads} | dict.fromkeys(("mma", "ldmatrix", "shfl"), WARP)

    def get(self, operand: str, kind: str) -> np.ndarray:
        dtype = dtype_of(kind)
        if operand not in self._registers:
            if operand[0] == "!":
                return ~self.get(operand[1:], kind)
            self._registers[operand] = np.full(self.count, self._bits(operand) % 2**64, np.uint64)
        value = self._registers[operand]
        if kind == "pred":
            return value.astype(bool, copy=False)
        return value.astype(f"u{dtype.itemsize}", copy=False).view(dtype)

    def _bits(self, operand: str) -> int:
        if operand in self.kernel.register_bits:
            return -1  # A register that was never set.
        if operand in self.kernel.shared:
            return self.kernel.shared[operand]
        return int(operand[2:], 16) if operand[:2] == "0f" else int(operand.rstrip("U"), 0)

    def address(self, operand: str, kind: str) -> np.ndarray:
        base, _, offset = operand.strip("[]").partition("+")
        return self.get(base, kind) + self.get(offset or "0", kind)

    def set(self, register: str, value: np.ndarray) -> None:
        bits = self.kernel.register_bits[register]
        if value.dtype.kind == "f":
            value = value.view(f"u{value.itemsize}")
        value = value.astype(bool if bits == 1 else f"u{bits // 8}", copy=False)
        if self.active is not self._everyone:
            earlier = self.get(register, "pred" if bits == 1 else f"u{bits}")
            value = np.where(self.active, value, earlier)
        self._registers[register] = value

    def run(self) -> None:
        places = np.zeros(self.count, int)
        joins = set(self.kernel.labels.values())
        with np.errstate(all="ignore"):
            while (live := places < _DONE).any():
                at, here = self._next(places, live)
                self._advance(at, here, places, joins if (here != live).any() else set())

    def _together(self, at: int, here: np.ndarray) -> np.ndarray:
        """The threads that can go on, as an instruction may wait for their warp or their block."""
        size = self._groups.get(self.kernel.code[at].name)
        return here.reshape(-1, size).all(axis=1).repeat(size) if size else here

    def _next(self, places: np.ndarray, live: np.ndarray) -> tuple[int, np.ndarray]:
        for at in np.unique(places[live]).tolist():
            if (ready := self._together(at, places == at)).any():
                return at, self._everyone if ready.all() else ready
        raise FaultError(f"a deadlock in {self.kernel.name}")

    def _advance(self, at: int, here: np.ndarray, places: np.ndarray, joins: set[int]) -> None:
        """Run up to a branch, a wait, or a label at which other threads may join."""
        while True:
            instruction, self.active = self.kernel.code[at], here
            if instruction.guard:
                require(instruction.name not in self._groups, "a guard on a collective instruction")
                self.active = here & self.get(instruction.guard, "pred")
            at += 1
            if instruction.name in ("bra", "ret"):
                goal = (
                    self.kernel.labels[instruction.operands[0]] if instruction.operands else _DONE
                )
                places[here] = at
                places[self.active] = goal
                return
            if self.active is here or self.active.any():
                self._execute(instruction)
            apart = here is not self._everyone
            if apart and (at in joins or self.kernel.code[at].name in self._groups):
                places[here] = at
                return

    def _execute(self, instruction: Instruction) -> None:
        try:
            INSTRUCTIONS[instruction.name](self, instruction.modifiers, *instruction.operands)
        except Exception as error:
            error.add_note(f"at `{instruction.text}` in {self.kernel.name}")
            raise
