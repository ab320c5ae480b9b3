"""The plain ops. Each allocates its result, picks a grid, and launches a kernel."""
