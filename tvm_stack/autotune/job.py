"""A library on a device, and the sizes at which that device tries its variants."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.measure.catalog import SHORT_STEPS, Catalog, limits_of
from tvm_stack.measure.subjects import LONGEST_STEP, Bucket, Limits, Subject
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.options import LoadOptions

Weights = dict[Bucket, float]  # steps, and how much each one's speed counts

# One stream's decoding counts for half, and a batch's and a prompt's share the rest.
_HOST_STEPS = {Bucket(1, 1, 512): 0.5, Bucket(16, 1, 128): 0.2, Bucket(1, 128, 256): 0.3}
_CARD_STEPS = {
    Bucket(1, 1, 2048): 0.4,
    Bucket(16, 1, 512): 0.15,
    Bucket(128, 1, 256): 0.15,
    Bucket(1, 512, 512): 0.1,
    Bucket(1, LONGEST_STEP, LONGEST_STEP): 0.2,
}
_TENSOR_STEPS = {Bucket(1, 16): 0.3, Bucket(1, 128): 0.3, Bucket(1, 512): 0.4}


@dataclass(frozen=True)
class Job:
    folder: Path
    manifest: Manifest  # for a rank, that of its own part
    choice: Choice
    catalog: Catalog
    options: LoadOptions
    threads: int
    part: bool = False  # it is one rank of several, so its results are not the model's
    steps: Weights | None = None  # replace the usual ones, up to the library's own limits

    @property
    def mode(self) -> str:
        """What else the outcome depends on, beside the device and the library."""
        if self.choice.kind == "cpu":
            return f"{self.threads}-threads"
        order = "deterministic" if self.options.deterministic else "default"
        return f"{order}-split-{split.key}" if (split := self.choice.split) else order

    @property
    def weights(self) -> Weights:
        if self.steps:
            return self.steps
        if not self.manifest.generates:
            return {step._replace(context=step.tokens): weight for step, weight in _TENSOR_STEPS.items()}
        card = self.choice.card
        return _CARD_STEPS if card and not card.software and not card.integrated else _HOST_STEPS

    def weights_of(self, subject: Subject) -> dict[int | None, dict[str, float]]:
        """The weights of the sizes at which it is timed, for each length of step that chooses for itself.

        The key is one of the short steps, or None for the longest that there is.
        """
        short = SHORT_STEPS if self.manifest.generates and self.choice.kind != "cpu" else ()
        found = defaultdict[int | None, dict[str, float]](dict)
        for step, weight in self.weights.items():
            for bucket in subject.calls(step):
                own = found[next((most for most in short if bucket.rows <= most), None)]
                own[str(bucket)] = own.get(str(bucket), 0) + weight
        if None not in found:
            found[None] = found.pop(max(filter(None, found)))
        return found

    @property
    def subjects(self) -> dict[str, Subject]:
        steps, library = tuple(self.weights), self.choice.library
        limits = limits_of(self.manifest, library, max(step.context for step in steps))
        rows = min(max(step.rows for step in steps), library.max_step_tokens)
        limits = Limits(rows, limits.head_rows, limits.context)
        return {name: replace(entry.subject(limits), steps=steps) for name, entry in self.catalog.items()}
