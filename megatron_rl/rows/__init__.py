"""What a row of data says: its prompt, its messages and its label."""
