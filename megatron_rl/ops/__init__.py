"""Bindings of csrc/, each beside its torch reference."""
