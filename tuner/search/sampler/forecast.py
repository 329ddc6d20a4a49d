"""A task's most promising configs, to be drawn one by one until the next fit."""

from dataclasses import dataclass

import numpy as np

from tuner.core.domain import Rows
from tuner.search.sampler.covariance import Floats
from tuner.search.sampler.encoding import Columns
from tuner.search.sampler.posterior import expected_improvement


@dataclass
class Forecast:
    rows: Rows
    x: Columns
    lead: Floats  # over the best so far
    covariance: Floats
    noise: float
    worth: Floats  # turns an expected improvement into a share of the latency; 0 once drawn

    def gains(self, boldness: float) -> Floats:
        """What each config is expected to save. A boldness under 1 discounts the uncertain ones."""
        deviation = boldness * np.sqrt(np.maximum(self.covariance.diagonal(), 0) + self.noise)
        return expected_improvement(self.lead, deviation) * self.worth

    def draw(self, place: int) -> Rows:
        """Its result will tell about its likes too, so they lose their uncertainty, and a batch spreads out."""
        column = self.covariance[place].copy()
        self.covariance -= np.outer(column, column / (max(column[place], 0) + self.noise))
        self.worth[place] = 0
        return np.asarray(self.rows[place])
