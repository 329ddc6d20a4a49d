"""Telling a difference in time from noise."""

_TIE = 1.02  # two times this close are a tie, however narrow their intervals


def beyond_noise(slow: float, slow_span: tuple[float, float], fast: float, fast_span: tuple[float, float]) -> bool:
    """Whether the first median is truly the greater. Each comes with its 95% interval."""
    return slow > _TIE * fast and slow_span[0] > fast_span[1]
