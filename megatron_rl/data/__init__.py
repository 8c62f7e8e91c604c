"""Prompt files, row formats and the stream of prompts."""
