"""A user's data and model, which go one way through these files.

1. Read: `forms` tells what was given, `loaders` runs a DataLoader, and `source` gives blocks.
2. Check: `tables` matches rows and columns, `repeats` looks for copies, and `reading` sums up.
3. Make a task: `examples` holds the data, `fresh` builds the model, and `problem` joins the two.

`rows` is the toolbox for all three, and imports none of them.
"""
