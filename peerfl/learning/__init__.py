"""The built-in models, optimizers and losses by name, with no torch imported."""

MODELS = ("mlp", "tiny", "small", "baseline", "large", "xlarge", "celeba", "lstm")
OPTIMIZERS = ("sgd", "adam", "adamw")
LOSSES = ("auto", "cross-entropy", "bce", "mse", "l1")
