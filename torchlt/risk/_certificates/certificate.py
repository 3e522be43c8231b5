"""Guarantees, as sentences and as JSON."""

import json
import math
from collections.abc import Hashable, Iterator
from dataclasses import asdict, dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

from torchlt._core.results import format_table
from torchlt._core.storage import Storable

_VERSION = 2
METHOD_NAMES = {
    "clopper_pearson": "Clopper-Pearson",
    "kl": "kl",
    "mixture": "betting mixture",
    "anytime": "anytime betting",
    "betting": "betting",
    "bernstein": "empirical Bernstein",
    "discordant": "exact paired",
    "pac_bayes": "PAC-Bayes-kl",
    "order_statistic": "order-statistic",
    "binomial_tests": "binomial-test",
    "conformal": "split-conformal",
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
    return "\n".join([claim, *[f"δ: {spent}."] * bool(spent), "This assumes that:", *(f"- {a}" for a in assumptions)])


def json_of(fields: dict[str, Any]) -> str:
    return json.dumps({"version": _VERSION, **fields}, indent=2, allow_nan=False)


def fields_in(text: str, kind: type, key: str) -> dict[str, Any]:
    """The fields in the JSON of this ``kind`` of result, which has ``key`` among them."""
    stored = json.loads(text)
    if not isinstance(stored, dict) or stored.pop("version", None) not in range(1, _VERSION + 1) or key not in stored:
        raise ValueError(
            f"text must be a {kind.__name__}'s JSON of version {_VERSION} or earlier; a later one needs a later torchlt"
        )
    return stored


@dataclass(frozen=True, repr=False)
class Certificate(Storable):
    """With probability at least 1 − ``delta`` over the data, the true value is between ``lower`` and ``upper``.

    A loss is bounded from above and a metric from below, unless both were asked for. The other end is then the range's.
    """

    empirical: float
    upper: float
    n: int
    """The independent examples, or groups of them, that the bound rests on."""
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
    lower: float = -math.inf
    sides: str = "upper"
    """Which ends are bounds: "upper", "lower" or "both"."""
    note: str = ""
    """Why the bound is vacuous, if it is."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "lower", max(self.lower, self.loss_range[0]))
        if math.isnan(self.empirical):  # one NaN object, so that equal certificates compare equal
            object.__setattr__(self, "empirical", math.nan)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def to_json(self) -> str:
        """The certificate as text, which `from_json` reads."""
        return json_of(self._fields())

    @classmethod
    def from_json(cls, text: str) -> "Certificate":
        """The certificate that `to_json` wrote, in this or any earlier version.

        Args:
            text: The JSON.
        """
        return cls._of_fields(fields_in(text, cls, "empirical"))

    def _fields(self) -> dict[str, Any]:
        return asdict(self) | {"empirical": None if math.isnan(self.empirical) else self.empirical}

    @classmethod
    def _of_fields(cls, stored: dict[str, Any]) -> "Certificate":
        stored.update({name: tuple(stored[name]) for name in ("assumptions", "loss_range")})
        if stored["empirical"] is None:  # JSON has no NaN
            stored["empirical"] = math.nan
        return cls(**stored)

    def _claim(self) -> str:
        """Such as "at most 0.03"."""
        low, high = self.loss_range
        upper = outwards(self.upper, up=True, origin=low)
        lower = outwards(self.lower, up=False, origin=high if high - self.lower < (high - low) / 100 else low)
        return {"upper": f"at most {upper}", "lower": f"at least {lower}", "both": f"between {lower} and {upper}"}[
            self.sides
        ]

    def __repr__(self) -> str:
        details = "".join(f", {name} {_detail(name, value)}" for name, value in self.details.items())
        opening = f"With {confidence(self.delta)} confidence" if self.delta else "On average over the draw of this data"
        measured = f"{self.empirical:.4g} measured, " if self.n else ""
        claim = (
            f"{opening}, {self.subject} is {self._claim()} "
            f"({measured}n = {self.n:,}; {METHOD_NAMES[self.method]} bound{details}). {self.note}"
        )
        return with_small_print(claim.rstrip(), self.deltas, self.assumptions)


@dataclass(frozen=True, repr=False)
class Certificates(Storable):
    """A `Certificate` for each class or segment. With probability at least 1 − ``delta`` they all hold at once.

    Index it by label, or iterate over its ``labels``.
    """

    labels: tuple[Any, ...]
    certificates: tuple[Certificate, ...]
    subject: str
    is_merit: bool
    """Whether the subject is better when it is higher."""
    by: str
    """Either "class" or "segment"."""

    @property
    def delta(self) -> float:
        return self.certificates[0].delta

    @property
    def worst_label(self) -> Any:
        """That with the greatest bound on a loss, or the least on a metric."""
        badness = [-each.lower if self.is_merit else each.upper for each in self.certificates]
        return self.labels[badness.index(max(badness))]

    @property
    def worst(self) -> Certificate:
        return self[self.worst_label]

    @property
    def lower(self) -> float:
        """A lower bound for all of them."""
        return min(certificate.lower for certificate in self.certificates)

    @property
    def upper(self) -> float:
        """An upper bound for all of them."""
        return max(certificate.upper for certificate in self.certificates)

    def __getitem__(self, label: Hashable) -> Certificate:
        if label == -1 and self.by == "class" and self.labels == (0, 1):  # labels of ±1 are read as 0 and 1
            label = 0
        if label not in self.labels:
            raise KeyError(label)
        return self.certificates[self.labels.index(label)]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def to_json(self) -> str:
        """The certificates as text, which `from_json` reads."""
        return json_of(vars(self) | {"certificates": [each._fields() for each in self.certificates]})

    @classmethod
    def from_json(cls, text: str) -> "Certificates":
        """The certificates that `to_json` wrote.

        Args:
            text: The JSON.
        """
        stored = fields_in(text, cls, "certificates")
        stored["certificates"] = tuple(map(Certificate._of_fields, stored["certificates"]))
        stored["labels"] = _as_tuples(stored["labels"])
        return cls(**stored)

    def __repr__(self) -> str:
        worst = self.worst
        claim = (
            f"With {confidence(self.delta)} confidence, all these bounds on {self.subject} hold at once. "
            f"The worst is for {self.by} {self.worst_label!r}: {worst._claim()}."
        )
        table = format_table(
            {
                self.by: list(map(repr, self.labels)),
                "n": [f"{each.n:,}" for each in self.certificates],
                "measured": [f"{each.empirical:.4g}" if each.n else "" for each in self.certificates],
                "bound": [each._claim() for each in self.certificates],
            }
        )
        notes = [each.note for each in self.certificates if each.note]
        return with_small_print("\n".join([claim, table, *notes]), worst.deltas, worst.assumptions)


def _detail(name: str, value: float) -> str:
    """With tied scores, a rounded threshold is another classifier."""
    return repr(value) if name == "threshold" else f"{value:,.6g}"


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def shares(delta: float, candidates: int, purpose: str = "the draw of the data", parts: int = 1) -> dict[str, float]:
    """What δ pays for, when it is split among candidates and then among ``parts`` of the data."""
    own = delta / candidates
    spent = {purpose: own / parts}
    if parts > 1:
        spent[f"the other {parts - 1:,} bounds" if parts > 2 else "the other bound"] = own - own / parts
    if candidates > 1:
        spent[f"the other {candidates - 1:,} candidates" if candidates > 2 else "the other candidate"] = delta - own
    return spent
