"""Checkpoint folders: manifests, the atomic store, retention and resume. Free of any backend."""
