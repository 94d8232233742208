"""Measuring what a build loses as it will ship, and mending it where that is too much.

The cheap mends come first: outlier channels move into the weights, and single layers get wider KV pages.
Then matrices get wider formats. A mend must halve the loss to be kept, unless the loss is near its limit.
"""

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np
import tvm
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import Rounding
from tvm_stack.artifact.weights import Shifts
from tvm_stack.compiler.passes.layout import split_head
from tvm_stack.errors import BuildError
from tvm_stack.formats.codec import limits_of
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.ir.calls import attention_ops
from tvm_stack.quant.interpreter import Array
from tvm_stack.quant.mend_pass import Mends, Site, apply_mends
from tvm_stack.quant.passthrough import KeptValues
from tvm_stack.quant.rules import short_name
from tvm_stack.quant.shipped import shipped_logits
from tvm_stack.quant.spool import Spool
from tvm_stack.quant.store import Shifted
from tvm_stack.quant.survey import Finding, Survey
from tvm_stack.selftest.answers import log_softmax, mean_divergence

_OVERFLOW = 1000.0  # the loss that stands for logits that are not finite, since JSON has no infinity
_HARMLESS = 0.005  # nats, or a tenth of the limit if that is less; q8 costs a small model about as much
_BY_CHANCE = 0.8  # of a uniform guess's cross-entropy; small trained models have under half of it
# KV pages lose as much as these formats.
_PAGES_AS = {"e4m3": "fp8", "int8": "q8", "float16": "f16", "float32": "f32"}


class Meter:
    """The mean KL divergence of a build from its source on one sequence, in nats."""

    def __init__(
        self,
        source: SourceModel,
        kept: KeptValues,
        spool: Spool,
        tokens: NDArray[np.int32],
        expected: Array,
        rows: Array | None = None,
    ) -> None:
        """`rows` are what an encoder-decoder's tower gives for these tokens, if it is rounded."""
        self._source, self._kept, self._spool = source, kept, spool
        self._tokens, self._expected = tokens, expected
        self._encoded = source.encoded(tokens[None])
        self._rows = self._encoded if rows is None else rows
        self.routes: list[Array] = []  # the experts that exact routers choose, once surveyed

    @property
    def predicts_text(self) -> bool:
        """Whether the source does clearly better than chance on the sequence. Random weights do not."""
        logprobs = log_softmax(self._expected[:-1])
        surprise = -logprobs[np.arange(len(logprobs)), self._tokens[1:]].mean()
        return bool(surprise < _BY_CHANCE * math.log(logprobs.shape[1]))

    def loss(self, graph: tvm.IRModule, steered: bool = False) -> float:
        """`steered` tokens keep the source's experts. At a near tie any rounding may pick another one."""
        routes = self.routes if steered else []
        logits = shipped_logits(graph, self._spool, self._tokens, routes, self._rows)
        loss = mean_divergence(self._expected, logits) if np.isfinite(logits).all() else _OVERFLOW
        return float(f"{loss:.1e}")

    def refuse_over(self, limit: float, graph: tvm.IRModule, loss: float) -> None:
        """`loss` is the graph's own."""
        if loss <= limit:
            return
        findings = self.survey(graph)
        if (loss := self.loss(graph, steered=True)) <= limit:
            return
        sites = sorted(findings, key=lambda site: -findings[site].errors[findings[site].asked])[:3]
        names = [f"the KV pages of layer {s}" if isinstance(s, int) else _short(s) for s in sites]
        found = "overflows" if loss == _OVERFLOW else f"is {loss:.2g} nats from its source"
        raise BuildError(
            f"In these formats the model {found} on a sample text, where a KL divergence of {limit:g} is "
            f"allowed. Most is lost in {', '.join(names)}. The build widens what it must, but not a format "
            "that --keep or --size chose, so leave those out or allow wider formats."
        )

    def survey(self, graph: tvm.IRModule) -> dict[Site, Finding]:
        """Later losses are measured from this graph's exact logits, which go with `routes`."""
        survey = Survey(Shifted(self._source), self._kept)
        logits = survey.run(graph, self._tokens[None], self._encoded, opt_level=0)
        assert logits is not None
        self._expected, self.routes = logits, survey.routes
        return survey.findings


def mend(
    meter: Meter, main: tvm.IRModule, graph: tvm.IRModule, fixed: Collection[Site], limit: float
) -> tuple[Mends, Rounding]:
    """`graph` is `main` with its head split off. `fixed` sites keep their format."""
    before = meter.loss(graph)
    if _is_harmless(before, limit):
        return Mends(), Rounding(before, before)

    def measure(mends: Mends, steered: bool = True) -> float:
        return meter.loss(split_head(apply_mends(mends)(main)) if mends else graph, steered)

    findings = meter.survey(graph)
    mender = _Mender(findings, fixed, measure, measure(Mends()) if meter.routes else before, limit)
    mender.run()
    if not (mends := mender.mends):
        return mends, Rounding(before, before)
    layers = attention_ops(graph)
    return mends, Rounding(
        measure(mends, steered=False) if meter.routes else mender.loss,
        before,
        tuple(map(str, mends.shifts)),
        {site: name for site, name in mends.formats.items() if isinstance(site, str)},
        tuple((index, mends.formats[layer]) for index, layer in enumerate(layers) if layer in mends.formats),
    )


def describe_mends(rounding: Rounding) -> str:
    def some(names: list[str]) -> str:
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    changes = {
        "Moved the scale of outlier channels into": [_short(name) for name in rounding.rescaled],
        "Widened": [f"{_short(name)} to {form}" for name, form in rounding.widened.items()],
        "Widened the KV pages of": [f"layer {n} to {dtype}" for n, dtype in rounding.wider_pages],
    }
    before = "an overflow" if rounding.unmended_loss == _OVERFLOW else f"{rounding.unmended_loss:.2g}"
    lines = [f"Mending took the KL divergence from the source from {before} to {rounding.loss:.2g} nats."]
    return "\n  ".join(lines + [f"{what} {some(names)}." for what, names in changes.items() if names])


def _short(name: str) -> str:
    """A weight's name, with its parts as `--keep` takes them."""
    return "+".join(short_name(part.partition(":")[0]) for part in name.split("+"))


def _unusual(name: str) -> float:
    """The error above which a site in that format, or with pages of that type, stands out."""
    return limits_of(_PAGES_AS.get(name, name)).matmul_error


def _is_harmless(loss: float, limit: float) -> bool:
    return loss <= min(_HARMLESS, limit / 10)


class _Mender:
    """`measure` gives the loss with some mends, and `loss` is that with none."""

    def __init__(
        self,
        findings: dict[Site, Finding],
        fixed: Collection[Site],
        measure: Callable[[Mends], float],
        loss: float,
        limit: float,
    ) -> None:
        self._findings, self._measure, self._limit = findings, measure, limit
        self._free = [site for site in findings if site not in fixed]
        self._goal = limit / 2  # other texts may lose more than the sample
        self.mends, self.loss = Mends(), loss

    def run(self) -> None:
        if _is_harmless(self.loss, self._limit):
            return
        shifts = {
            site: found.shifts
            for site, found in self._findings.items()
            if found.shifted_errors and found.shifted_errors[found.asked] < found.errors[found.asked] / 2
        }
        pages = self._for_unusual([site for site in self._free if isinstance(site, int)])
        self._try(pages, shifts)
        if not _is_harmless(self.loss / 4, self._limit):  # wider matrices cost speed and memory
            matrices = self._for_unusual([site for site in self._free if isinstance(site, str)])
            if self._try(matrices, {}) and not _is_harmless(self.loss, self._limit):
                self._try(pages, shifts)  # a larger loss may have hidden their gain
        if self.loss > self._goal:
            self._widen_until_sound()

    def _worst(self) -> list[Site]:
        """The sites, largest error first."""
        return sorted(self._findings, key=lambda site: -self._error(site))

    def _try(self, formats: Mapping[Site, str], shifts: Mapping[Site, Shifts]) -> bool:
        """Adds these formats and shifts to the mends, if they gain enough."""
        mends = Mends({**self.mends.formats, **formats}, {**self.mends.shifts, **shifts})
        if mends == self.mends:
            return False
        loss, needed = self._measure(mends), 0.9 if self.loss > self._goal else 0.5
        if gains := loss <= needed * self.loss or self.loss == _OVERFLOW:
            self.mends, self.loss = mends, loss
        return gains

    def _errors(self, site: Site) -> dict[str, float]:
        found = self._findings[site]
        return found.shifted_errors if found.shifted_errors and site in self.mends.shifts else found.errors

    def _format(self, site: Site) -> str:
        return self.mends.formats.get(site, self._findings[site].asked)

    def _error(self, site: Site) -> float:
        return self._errors(site)[self._format(site)]

    def _for_unusual(self, sites: list[Site]) -> dict[Site, str]:
        """Gives each site whose error stands out the narrowest format in which it does not."""
        asked = {found.asked for found in self._findings.values()}
        least = min(max(map(_unusual, asked)), _unusual("q8"))
        formats = {}
        for site in sites:
            found = self._findings[site]
            most = max(least, _unusual("q8" if found.exact else found.asked))
            if (now := self._error(site)) > most:
                most = max(most, now / 20) if math.isfinite(now) else most  # or is all but gone
                formats[site] = next(name for name, error in self._errors(site).items() if error <= most)
        return formats

    def _widen_until_sound(self) -> None:
        """Each round widens by one step the sites that make up half of the squared error."""
        goal, widest = self._goal, {site: [*self._errors(site)][-1] for site in self._free}
        if len(self._free) < len(self._findings):
            if (least := self._measure(Mends(widest, self.mends.shifts))) > self._limit:
                return
            goal = min(goal + least, self._limit)
        while self.loss > goal:
            if not (sites := [s for s in self._worst() if s in widest and self._format(s) != widest[s]]):
                return
            squares = np.cumsum([self._error(site) ** 2 for site in sites])
            overflowing = sum(math.isinf(self._error(site)) for site in sites)
            formats = dict(self.mends.formats)
            for site in sites[: overflowing or 1 + int((squares <= squares[-1] / 2).sum())]:
                names = list(self._errors(site))
                formats[site] = names[names.index(self._format(site)) + 1]
            self.mends = Mends(formats, self.mends.shifts)
            self.loss = self._measure(self.mends)
