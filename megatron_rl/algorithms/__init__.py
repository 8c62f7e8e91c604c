"""Advantages, losses and packing, shared by every backend."""
