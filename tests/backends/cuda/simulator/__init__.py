"""A GPU on the CPU: it takes the driver's calls, and interprets the PTX in the real binaries."""
