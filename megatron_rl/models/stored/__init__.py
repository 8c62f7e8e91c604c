"""How a model's folder stores its tensors, which an export must do in the same way."""
