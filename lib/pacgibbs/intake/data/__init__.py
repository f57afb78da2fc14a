"""A user's examples, which go one way through these files. `rows` is the toolbox for all.

1. Read: `forms` tells what was given, `loaders` runs a DataLoader, and `source` gives blocks.
2. Check: `tables` matches rows and columns, `repeats` looks for copies, and `reading` sums up.
3. Hold: `examples` keeps them, for a method that trains.
"""
