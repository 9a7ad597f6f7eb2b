"""A finished run's model as a folder to ship, and that model's predictions."""
