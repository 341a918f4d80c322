"""Runs a program of whole arrays on the blocks that each rank holds."""
