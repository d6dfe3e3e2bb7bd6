"""Knowledge distillation for `compact`: a small network that imitates a model and stores no training row."""
