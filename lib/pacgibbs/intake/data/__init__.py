"""Reading a user's examples, in whatever form they come."""
