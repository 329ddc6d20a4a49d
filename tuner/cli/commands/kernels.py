"""`tuner kernels`."""

from tuner.cli import options


def kernels(as_json: options.Json = False) -> None:
    """List the kernels that can be searched by name."""
    from tuner.cli.render.console import print_json, say
    from tuner.core.result import FORMAT
    from tuner.workload.targets import builtin_kernels

    found = sorted(builtin_kernels().items())
    if as_json:
        print_json({"format": FORMAT, "kernels": [{"name": name, "target": target} for name, target in found]})
        return
    for name, target in found:
        say(f"{name:<{max(len(name) for name, _ in found)}}  {target}")
