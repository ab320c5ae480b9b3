"""An emulator that plants a fault in a real kernel."""

from tests.simulation.emulator import EmulatedDevice


class Saboteur(EmulatedDevice):
    """Changes a piece of a kernel's source before compiling it."""

    def __init__(self, kernel, right, wrong, **options):
        super().__init__(**options)
        self.kernel, self.right, self.wrong = kernel, right, wrong

    def compile(self, source, names):
        if self.kernel in names:
            assert self.right in source, "the kernel has changed: plant this fault anew"
            source = source.replace(self.right, self.wrong)
        return super().compile(source, names)
