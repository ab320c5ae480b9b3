"""Runs a launch. A register is an array with a value for each thread.

The threads that stand at one instruction carry it out together. A branch may part them, and then
those at the earliest instruction go first, so that they catch up with the others and join them.
"""

import math

import numpy as np

from tests.simulation.emulator import KernelFault
from tests.simulation.ptx import memory
from tests.simulation.ptx.language import TYPES, WARP, bits_of, literal, unsigned

THREADS_AT_ONCE = 8192  # enough to hide Python's overhead, and few enough to stay in the cache


def launch(program, grid, block, arguments, shared, allocations):
    """Returns the statements of inline assembly that ran. `allocations` are (address, size)."""
    variables = dict(program.variables)
    for name, variable in variables.items():
        if variable.space == "shared" and not len(variable.content):
            variables[name] = variable._replace(content=np.empty(shared, np.uint8))
    for (name, parameter), argument in zip(program.parameters.items(), arguments, strict=True):
        variables[name] = parameter._replace(content=np.frombuffer(argument.tobytes(), np.uint8))

    blocks, assembly = np.arange(math.prod(grid)), set()
    step = THREADS_AT_ONCE // max(math.prod(block), WARP)
    for first in range(0, len(blocks), step):
        machine = Machine(program, grid, block, blocks[first : first + step])
        machine.set_up_memory(variables, allocations)
        with np.errstate(all="ignore"):  # a GPU overflows in silence
            machine.run()
        assembly |= machine.assembly
    return assembly - {None}


class Machine:
    """Some whole blocks of a launch. Each is padded to whole warps with threads that never live.

    Sets of threads are masks over all of them. `read` and `write` concern the present ones.
    """

    def __init__(self, program, grid, block, numbers):
        self.program = program
        self.block_size = math.ceil(math.prod(block) / WARP) * WARP
        self.threads = np.arange(len(numbers) * self.block_size)
        self.blocks, place = np.divmod(self.threads, self.block_size)
        self.alive = place < math.prod(block)
        self.registers = {}
        self._set_coordinates("tid", place, block)
        self._set_coordinates("ctaid", numbers[self.blocks], grid)
        self.spaces, self.addresses = {}, {}  # by the name of a space, and of a variable
        self.waiting = {0: self.alive.copy()}  # the threads at each instruction
        self.present = self.active = None  # those that run now: as a mask, and as an index
        self.assembly = set()  # the statements of inline assembly that have run
        self.copies = []  # asynchronous ones that have not landed
        self.groups = np.zeros_like(self.threads)  # of those, how many each thread has committed

    def _set_coordinates(self, name, numbers, sizes):
        for axis, size in zip("xyz", sizes, strict=True):
            numbers, coordinate = np.divmod(numbers, size)
            self.registers[f"%{name}.{axis}"] = coordinate.astype(np.uint32)
            self.registers[f"%n{name}.{axis}"] = np.full(len(numbers), size, np.uint32)

    def set_up_memory(self, variables, allocations):
        def within(space):
            return {name: one for name, one in variables.items() if one.space == space}

        zeros = np.zeros_like(self.threads)
        for space, users in [("param", zeros), ("shared", self.blocks), ("local", self.threads)]:
            self.spaces[space], addresses = memory.lay_out(space, within(space), users)
            self.addresses |= addresses
        tables = {name: one.content for name, one in within("global").items()}
        self.addresses |= {name: table.ctypes.data for name, table in tables.items()}
        regions = [(table.ctypes.data, len(table)) for table in tables.values()]
        self.spaces["global"] = memory.Space("global", [*allocations, *regions], zeros)

    # ---- Operands ----

    def read(self, operand, kind):
        """A value for each present thread, or one for all. Of a wider register, the low bits."""
        if operand in self.registers or operand in self.program.registers:
            values, dtype = self._register(operand)[self.active], TYPES[kind]
            if values.itemsize > dtype.itemsize:
                values = values.astype(unsigned(dtype.itemsize))
            return values.view(dtype)
        if operand[0] == "!":
            return ~self.read(operand[1:], kind)
        if operand[0] == "%":
            raise KernelFault(f"the interpreter does not know the register {operand}")
        return literal(str(self.addresses.get(operand, operand)), kind)

    def read_each(self, operand, kind):
        """Always a value for each present thread."""
        values = self.read(operand, kind)
        return values.repeat(len(self.threads[self.active])) if len(values) == 1 else values

    def read_vector(self, operands, kind):
        """(threads, len(operands))"""
        return np.stack([self.read_each(operand, kind) for operand in operands], axis=1)

    def write(self, name, values):
        """An integer is cut to fit the register, or extended as its sign demands."""
        self._register(name)[self.active] = bits_of(values) if values.dtype.kind == "f" else values

    def write_vector(self, names, values):
        for name, column in zip(names, values.T, strict=True):
            if name != "_":
                self.write(name, column)

    def _register(self, name):
        if name not in self.registers:
            junk = np.array(-1).astype(self.program.registers[name])
            self.registers[name] = np.full(len(self.threads), junk)
        return self.registers[name]

    def locate(self, space, address, size, chosen=slice(None)):
        """Where on the host the present threads' accesses go, or those of the `chosen` ones."""
        is_short = self.program.registers.get(address.base) == np.uint32
        kind = "u32" if is_short else "u64"
        sums = self.read_each(address.base, kind) + literal(str(address.offset), kind)
        threads = self.threads[self.active]
        return self.spaces[space].locate(threads[chosen], sums[chosen].astype(np.int64), size)

    # ---- Who runs next ----

    def run(self):
        while self.waiting:
            self._run_from(self._choose())

    def _choose(self):
        """The earliest instruction at which some threads can go on. They become the present."""
        for counter in sorted(self.waiting):
            instruction, threads = self.program.instructions[counter], self.waiting[counter]
            self._select(threads)
            if instruction.ready:
                self._select(threads & instruction.ready(self, *instruction.operands))
            if self.present.any():
                del self.waiting[counter]
                self._send(threads & ~self.present, counter)
                return counter
        stuck = "; ".join(self.program.instructions[counter].text for counter in self.waiting)
        raise KernelFault(f"threads wait for others that never come, at {stuck}")

    def _run_from(self, counter):
        """Until threads leave, meet others, or may have to wait."""
        instructions, threads = self.program.instructions, self.present
        while True:
            left = self._execute(instructions[counter])
            counter += 1
            if left is not None:
                return self._send(threads & ~left, counter)
            if counter in self.waiting or instructions[counter].ready:
                return self._send(threads, counter)

    def _execute(self, instruction):
        """Returns the threads that have jumped or ended, or None if it does neither."""
        everyone = self.present, self.active
        if instruction.guard:
            guarded = self.present.copy()
            guarded[self.active] = self.read(instruction.guard, "pred")
            if not guarded.any():
                return None
            self._select(guarded)
        try:
            left = instruction.execute(self, *instruction.operands)
        except KernelFault as fault:
            raise KernelFault(f"{fault}\n{instruction.text}") from None
        self.assembly.add(instruction.assembly)
        self.present, self.active = everyone
        return left

    def _select(self, threads):
        self.present = threads
        self.active = slice(None) if threads.all() else np.flatnonzero(threads)

    def _send(self, threads, counter):
        if threads.any():
            self.waiting[counter] = threads | self.waiting.get(counter, False)

    def jump(self, label):
        self._send(self.present, self.program.labels[label])
        return self.present

    def end(self):
        self.alive &= ~self.present
        return self.present
