"""What takes a GPU's place in the tests. docs/architecture.md says what each part can show.

emulator/  runs a kernel's source on the CPU, and watches every load and store
ptx/       runs what NVRTC makes of a kernel, with its inline assembly
stand_in/  answers CUDA's calls beneath the real CuPy

Their own tests are in tests/simulation_checks/.
"""
