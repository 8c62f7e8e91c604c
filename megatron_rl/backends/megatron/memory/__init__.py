"""What a rank will hold, worked out from the settings before anything is loaded.

Each formula counts the tensors that the code keeps. `ranks.py` puts them together.
"""
