"""Grids, meshes and particles, and saving what is spread over ranks."""
