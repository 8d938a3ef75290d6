"""Keeps experts' Cholesky factors, which are large but can be recomputed."""

from surrogates.models.gp.expert import Expert
from surrogates.models.gp.factorization import Factor


class FactorCache:
    """It keeps the factors of all of a committee's experts, or of none."""

    def __init__(self, factors: dict[Expert, Factor] | None = None) -> None:
        self.factors = factors or {}
        self.is_enabled = False

    def get_factor(self, expert: Expert) -> Factor:
        factor = self.factors.get(expert) or expert.factorize()
        if self.is_enabled:
            self.factors[expert] = factor
        return factor

    def set_budget(self, experts: list[Expert], budget: float) -> int:
        """Enable the cache if their factors have at most `budget` elements. Returns how many it will hold."""
        element_count = sum(len(expert.rows) ** 2 for expert in experts)
        self.is_enabled = element_count <= budget
        if not self.is_enabled:
            self.factors.clear()
        return element_count if self.is_enabled else 0

    def __getstate__(self) -> dict:
        return vars(self) | {"factors": {}}
