# What `distembed train` runs with no config: every key at its default, which a run's config.yaml lists.
# Without data.path the data is a generated click log.
task: binary
