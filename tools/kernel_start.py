"""What a notebook's kernel runs first under make, through PYTHONSTARTUP."""

import gc

# Imports and plans make many small objects, which all stay alive.
gc.set_threshold(50_000)
