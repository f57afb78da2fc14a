"""A user's model and examples, which become a `Task`.

`data` reads the examples, `fresh` builds the model, and `problem` joins the two.
"""
