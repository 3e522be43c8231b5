"""Guarantees on true risk, as sentences and as JSON."""

import json
import math
from dataclasses import asdict, dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

from torchlt._core.storage import Storable

_VERSION = 1
METHOD_NAMES = {
    "clopper_pearson": "Clopper-Pearson",
    "kl": "kl",
    "betting": "betting",
    "bernstein": "empirical Bernstein",
    "discordant": "exact paired",
    "pac_bayes": "PAC-Bayes-kl",
}


def outwards(value: float, *, up: bool, origin: float = 0.0) -> str:
    """Four digits of the distance from ``origin``, rounded so that the printed statement still holds."""
    digits = 4 + (max(0, Decimal(value).adjusted() - Decimal(value - origin).adjusted()) if value != origin else 13)
    return f"{float(Context(digits, ROUND_CEILING if up else ROUND_FLOOR).create_decimal(repr(value))):.{digits}g}"


def confidence(delta: float) -> str:
    digits = 4 - math.floor(math.log10(delta))
    return f"{Context(digits, ROUND_FLOOR).subtract(100, 100 * Decimal(repr(delta))).normalize(Context(digits)):f}%"


def with_small_print(claim: str, deltas: dict[str, float], assumptions: tuple[str, ...]) -> str:
    spent = "; ".join(f"{share:.4g} for {purpose}" for purpose, share in deltas.items())
    return "\n".join([claim, f"δ: {spent}.", "This assumes that:", *(f"- {line}" for line in assumptions)])


@dataclass(frozen=True, repr=False)
class Certificate(Storable):
    """With probability at least 1 − ``delta`` over the data, the true risk is at most ``upper``."""

    empirical: float
    upper: float
    n: int
    """The independent examples, or groups of them, that were seen."""
    delta: float
    method: str
    subject: str
    """What is bounded, in words."""
    deltas: dict[str, float]
    """What each share of ``delta`` pays for."""
    assumptions: tuple[str, ...]
    candidates: int = 1
    loss_range: tuple[float, float] = (0.0, 1.0)
    seed: int | None = None
    """Of the method's own random draws, if it makes any."""
    details: dict[str, float] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)}, indent=2)

    @classmethod
    def from_json(cls, text: str) -> "Certificate":
        stored = json.loads(text)
        if not isinstance(stored, dict) or stored.pop("version", None) != _VERSION:
            raise ValueError(
                f"text must be a Certificate's JSON of version {_VERSION}; a later one needs a later torchlt"
            )
        stored.update({name: tuple(stored[name]) for name in ("assumptions", "loss_range")})
        return cls(**stored)

    def __repr__(self) -> str:
        details = "".join(f", {name} {value:,.6g}" for name, value in self.details.items())
        upper = outwards(self.upper, up=True, origin=self.loss_range[0])
        claim = (
            f"With {confidence(self.delta)} confidence, {self.subject} is at most {upper} "
            f"({self.empirical:.4g} measured, n = {self.n:,}; {METHOD_NAMES[self.method]} bound{details})."
        )
        return with_small_print(claim, self.deltas, self.assumptions)


def shares(delta: float, candidates: int, purpose: str = "the draw of the data") -> dict[str, float]:
    if candidates == 1:
        return {purpose: delta}
    return {
        purpose: delta / candidates,
        f"the other {candidates - 1:,} candidates" if candidates > 2 else "the other candidate": delta
        - delta / candidates,
    }
