"""Certificates for your own classifier. `pacgibbs` exports the public names."""
