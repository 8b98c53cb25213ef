"""LoRA on our own layers, in the files that PEFT reads and writes."""
