"""One HTML page from the folders of runs. Nothing here imports torch."""
