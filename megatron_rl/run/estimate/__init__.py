"""A run's memory estimate, its text, and the settings that would make a run fit."""
