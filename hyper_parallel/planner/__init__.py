"""Works out what a run would need, by arithmetic alone: no framework, ranks or tensors."""
