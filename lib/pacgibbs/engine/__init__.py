"""The same method, fast: many chains at once, on a kernel or a GPU.

It gives the files at the top of the package their batches, their noise and a quick `h`.
"""
