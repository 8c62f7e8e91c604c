"""Recordings of rollouts."""
