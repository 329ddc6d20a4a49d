"""The built-in workloads, one TOML file each."""
