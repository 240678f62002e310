"""The `flax-profiling` command. Each subcommand is a module with `run(options) -> int`."""
