"""The process: its device, its peers, and how it fails."""
