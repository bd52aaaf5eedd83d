"""The command line: configs, data, models and the trainer. Nothing here is a public Python name."""
