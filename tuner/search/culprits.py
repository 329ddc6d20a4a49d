"""Which parameter values a set of failing configs have in common."""

from collections.abc import Sequence

from tuner.core.task import Config, text_of


def shared_values(failing: Sequence[Config], passing: Sequence[Config]) -> str | None:
    """A phrase such as `all have BLOCK=64, and no passing config does`, or None if nothing sets them apart."""
    if not failing or not passing:
        return None
    common = {name: value for name, value in failing[0].items() if all(c.get(name) == value for c in failing)}
    # Takes the value that clears the most passing configs, until none is left to clear.
    suspects: Config = {}
    alike = list(passing)
    while alike and common:
        name = min(common, key=lambda name: sum(config.get(name) == common[name] for config in alike))
        value = common.pop(name)
        fewer = [config for config in alike if config.get(name) == value]
        if len(fewer) < len(alike):
            suspects[name], alike = value, fewer
    if suspects and not alike:
        return f"all have {text_of(suspects, ' and ')}, and no passing config does"
    for name in failing[0]:
        bad = dict.fromkeys(config.get(name) for config in failing)
        if not any(config.get(name) in bad for config in passing):
            return f"all have {' or '.join(text_of({name: value}) for value in bad)}, and no passing config does"
    return f"all have {text_of(suspects, ' and ')}, as do {len(alike)} that pass" if suspects else None
