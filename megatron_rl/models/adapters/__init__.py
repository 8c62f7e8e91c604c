"""LoRA adapters as PEFT defines and stores them."""
