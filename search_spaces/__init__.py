"""The built-in kernels' spaces, one TOML file each."""
