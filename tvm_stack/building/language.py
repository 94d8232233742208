"""A build, from a checkpoint to an artifact."""

import functools
import math
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tvm
from msgspec.structs import replace
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import GRAPH_FILE, Calibration, Manifest, ModelInfo, Rounding
from tvm_stack.artifact.modalities import Modality
from tvm_stack.artifact.profiles import Profile
from tvm_stack.artifact.weights import Part, Shifts, Weight
from tvm_stack.artifact.writer import staged_folder, write_manifest
from tvm_stack.backends.base import Backend
from tvm_stack.building.check import check_graph, source_logits
from tvm_stack.building.draft_head import HeadBuild
from tvm_stack.building.encoder import EncoderBuild
from tvm_stack.building.media import MediaBuild
from tvm_stack.building.options import BuildOptions
from tvm_stack.building.own_text import write_own_text
from tvm_stack.building.ranks import Ranks
from tvm_stack.building.targets import Compiling, compile_libraries, compiler_errors, make_backends
from tvm_stack.checkpoints.hub import Location
from tvm_stack.checkpoints.tokenizer import export_source_text
from tvm_stack.compiler.library import LanguageLibrary
from tvm_stack.compiler.passes.layout import split_head
from tvm_stack.compiler.passes.tables import cut_tables, table_pieces
from tvm_stack.compiler.pipeline import PassRunner, graph_passes
from tvm_stack.errors import BuildError, GenerationError
from tvm_stack.formats import FORMATS, Format, dequantize, quantize
from tvm_stack.formats.codec import Floats
from tvm_stack.frontend.decoder.encoder_decoder import EncoderDecoder
from tvm_stack.frontend.decoder.importer import import_decoder, open_decoder, refusal
from tvm_stack.frontend.decoder.source import SourceModel, quiet_transformers
from tvm_stack.frontend.decoder.to_relax import Precision
from tvm_stack.frontend.threads import one_thread
from tvm_stack.ir.calls import attention_layers, module_calls, module_weights, recurrent_layers, shape_of
from tvm_stack.ops import PAGE_SIZE, TopK
from tvm_stack.quant.budget import Budget, folder_bytes, other_bytes, weight_bytes
from tvm_stack.quant.calibrate import InputOverflowError, calibrate, calibrated_weights, matrix_names
from tvm_stack.quant.effort import default_effort
from tvm_stack.quant.importance import Importance
from tvm_stack.quant.interpreter import Array
from tvm_stack.quant.mend_pass import Mends, apply_mends
from tvm_stack.quant.mending import Meter, describe_mends, mend
from tvm_stack.quant.passthrough import KeptValues
from tvm_stack.quant.regroup import regroup
from tvm_stack.quant.rules import match_rules
from tvm_stack.quant.samples import Samples
from tvm_stack.quant.sensitivity import measure_losses
from tvm_stack.quant.shifts import factors
from tvm_stack.quant.spool import Spool
from tvm_stack.quant.store import Shards
from tvm_stack.selftest.answers import Answers, allowed_divergence, divergence_limit
from tvm_stack.support.phrases import first_few
from tvm_stack.support.progress import Progress
from tvm_stack.version import __version__


def build_artifact(location: Location, options: BuildOptions, output: Path, progress: Progress) -> None:
    backends = make_backends(options.profiles, options.optional)
    with staged_folder(output) as folder, quiet_transformers(), compiler_errors(location.name), one_thread():
        with progress.stage(f"Importing {location.name}"):
            build = _Build(open_decoder(location), options, backends, folder, progress)
        if unused := build.source.unused:
            warnings.warn(
                f"{len(unused)} tensors of the checkpoint are not part of the model that config.json "
                f"describes, and are left out: {', '.join(unused[:3])}.",
                stacklevel=3,
            )
        try:
            manifest = build.run()
        finally:
            build.spool.keep_only()
        if build.kept.notice:
            warnings.warn(build.kept.notice, stacklevel=3)
        if unseen := manifest.calibration and manifest.calibration.unseen:
            warnings.warn(
                f"No token of the text reached {len(unseen)} matrices or experts, so they were rounded "
                f"without it: {first_few(unseen, 3)}. The manifest lists them. "
                "`--calibrate` with more tokens, or a more varied text, may reach them.",
                stacklevel=3,
            )
        write_manifest(folder, manifest)


class _Build:
    _main: tvm.IRModule  # the fused graph before it is split
    _model: ModelInfo
    _ranks: Ranks | None

    def __init__(
        self,
        source: SourceModel,
        options: BuildOptions,
        backends: dict[Profile, Backend],
        folder: Path,
        progress: Progress,
    ) -> None:
        self.source, self.kept = source, KeptValues(source, options.quant, options.quant_given)
        self._encoder, self._towers = None, dict[Modality, Manifest]()
        if isinstance(source, EncoderDecoder):
            self._encoder = EncoderBuild(source, options, folder, progress)
        self._head = HeadBuild(source, options, progress)
        self._options, self._backends, self._folder, self._progress = options, backends, folder, progress
        self.spool, self._mends = Spool(folder, self.kept.encode), Mends()
        self._ruled = match_rules(source, options.recipe.rules)
        self._graph = self._import(self._ruled)
        matrices = {part.source for w in self._weights if _has_chosen_format(w) for part in w.parts}
        match_rules(source, options.recipe.rules, among=matrices)  # only the graph tells which are routers
        self._media = MediaBuild(source, options, folder, progress)
        self._describe()
        self._text = export_source_text(source.location, folder, self._model.vocab_size, source.config)
        if self._encoder:
            self._model, self._text = self._encoder.described(self._graph, self._model, self._text)
        self._samples = Samples(folder, self._text, self._model, options.recipe.text)

    def run(self) -> Manifest:
        """Writes all but the manifest. What can be refused is refused before the slow stages."""
        recipe, budget = self._options.recipe, None
        if recipe.size is not None:
            budget = Budget(recipe.size, self._weights, self._ruled)
            budget.spare(folder_bytes(self._folder))
        if recipe.calibrates and not self._fitted:
            raise BuildError(
                "--calibrate has nothing to round: every layer's matrices are floats, or keep a quantized "
                "source's own values. Leave it out, or build a float checkpoint with `--quant q4`."
            )
        sequences = self._samples.for_calibration(recipe.tokens) if recipe.text else None
        error = self._check(self.kept.importance) if self._encoder else self._check_with_towers()
        if self._encoder:
            self._towers = self._encoder.towers(self._samples.for_measuring())
        with self._progress.stage(
            f"Rounding the weights to {self.kept.quant}, and measuring what that loses"
        ):
            meter = self._meter()
            rounding = self._mend(meter)
        if self._mends:
            self._progress.note(describe_mends(rounding))
            error = self._check()
            self._ranks = self._ranks and Ranks(self._main, self._model, self._options)
        if self._ranks:
            with self._progress.stage(f"Checking its {self._options.ranks} ranks against Transformers"):
                error = max(error, self._ranks.check(self.source))
        manifest = self._compile(error, rounding)
        if budget:
            manifest = self._fill(budget, manifest)
            manifest = self._measured(meter, manifest)
        if recipe.calibrates:
            manifest = self._calibrate(manifest, meter, recipe.tokens, sequences)
        elif recipe.calibrates is None:
            manifest = self._calibrate_by_default(manifest, meter)
        assert manifest.rounding
        if budget or manifest.calibration:
            meter.refuse_over(allowed_divergence(manifest), self._graph, manifest.rounding.loss)
        self._store()
        return replace(manifest, requantized=self.kept.requantized)

    @property
    def _fitted(self) -> list[Weight]:
        return calibrated_weights(self._graph, self.source, self.kept)

    @property
    def _weights(self) -> list[Weight]:
        return module_weights(self._graph)

    def _describe(self) -> None:
        self._model = self._media.with_rows(_describe(self._graph, self.source, self._options))
        self._ranks = Ranks(self._main, self._model, self._options) if self._options.ranks > 1 else None

    def _check_with_towers(self) -> float:
        """Builds those that can be reproduced. Unless there are any, the decoder reads no rows."""
        media, text_only = self._media, (self._main, self._graph, self.source.max_context)
        media.find(self._text, self._model.vocab_size)
        while media.reading != self.source.rows and media.reading:
            self.source.rows = media.reading
            with media.or_left_out():
                with self._progress.stage("Importing it to read rows"):
                    self._graph = self._import(self._ruled)
                    self._describe()
                error = self._check(self.kept.importance)
                media.build(self._graph, error)
        if not media.reading:
            self.source.rows, (self._main, self._graph, self.source.max_context) = None, text_only
            if self._model.media_width:
                self._describe()
            error = self._check(self.kept.importance)
        self._model, self._text = media.with_rows(self._model), media.with_recipes(self._text)
        return error

    def _import(self, chosen: Mapping[str, Format]) -> tvm.IRModule:
        options = self._options
        precision = Precision(
            options.matrices, options.vocabulary, options.kv_dtype, self.kept.formats, chosen
        )
        graph = import_decoder(self.source, precision)
        self._passes = PassRunner(options.dump and options.dump / "graph")
        self._passes.record(graph, "Import")
        self._main = self._passes.run(graph, [regroup(self.kept), *graph_passes()[:-1]])
        self._head.trace(precision, self.kept)
        return self._finish()

    def _finish(self) -> tvm.IRModule:
        """`_main` gets the mends, which it has not had yet."""
        self._main = self._passes.run(self._main, [apply_mends(self._mends)] if self._mends else [])
        return self._passes.run(self._main, [split_head])

    def _check(self, importance: Importance | None = None) -> float:
        with self._progress.stage("Checking the graph against Transformers"):
            return check_graph(self._graph, self.source, self._model, importance)

    def _meter(self) -> Meter:
        """Makes the meter, and leaves the source's answers in the folder for the artifact's self-test."""
        tokens = self._samples.for_measuring()
        (expected,) = source_logits(self.source, tokens[None])
        routed = any(isinstance(call.op, TopK) for call in module_calls(self._graph))
        Answers.of(tokens, expected, routed).write(self._folder)
        rows = self._encoder.shipped_rows if self._encoder else None
        return Meter(self.source, self.kept, self.spool, tokens, expected, rows)

    def _mend(self, meter: Meter) -> Rounding:
        recipe = self._options.recipe
        formats = [self.kept.quant, *(rule.format.name for rule in recipe.rules)]
        limit, budgeted = divergence_limit(formats, self._model.kv_dtype), recipe.size is not None
        fixed = [w.name for w in self._weights if budgeted or any(p.source in self._ruled for p in w.parts)]
        self._mends, rounding = mend(meter, self._main, self._graph, fixed, limit)
        if self._mends:
            self._graph = self._finish()
        if not budgeted:
            meter.refuse_over(limit, self._graph, rounding.loss)
        return rounding

    def _measured(self, meter: Meter, manifest: Manifest) -> Manifest:
        """With the loss of the weights as they now are."""
        with self._progress.stage("Measuring what these weights lose"):
            loss = meter.loss(self._graph)
        assert manifest.rounding
        unmended = manifest.rounding.unmended_loss if self._mends else loss
        return replace(manifest, rounding=replace(manifest.rounding, loss=loss, unmended_loss=unmended))

    def _compile(self, check_error: float, rounding: Rounding | None) -> Manifest:
        location, recipe = self.source.location, self._options.recipe
        self._shipped = self._head.joined(self._main, check_error) or self._graph
        graph = cut_tables(self._shipped)
        (self._folder / GRAPH_FILE).write_text(tvm.ir.save_json(graph), encoding="utf-8")
        how = Compiling(self._options.dump, self._progress, self._options.variants)
        compiling = self._backends, self._folder, how
        ranks = self._ranks.compile(*compiling) if self._ranks else ()
        manifest = Manifest(
            ranks=ranks,
            towers=self._towers | self._media.towers,
            tvmstack_version=__version__,
            tvm_version=tvm.__version__,
            name=location.name,
            source=location.source,
            quant=self.kept.quant,
            kept_formats=bool(self.kept.formats),
            keep=tuple(map(str, recipe.rules)),
            size_budget=recipe.size,
            language=self._model,
            text=self._text,
            check_error=float(f"{check_error:.1e}"),
            rounding=rounding,
            libraries=ranks[0].libraries if ranks else compile_libraries(LanguageLibrary, graph, *compiling),
            weights=tuple(module_weights(graph)),
            files={},
        )
        return self._head.described(manifest, graph)

    def _fill(self, budget: Budget, manifest: Manifest) -> Manifest:
        """More formats make more kernels, so a choice may turn out too large, and is then made again."""
        other, raised = self._other_bytes(manifest), dict[str, Format]()
        budget.spare(other)
        sequences = self._samples.for_sensitivity()
        with self._progress.stage("Measuring what each matrix loses at q4", sequences.size) as advance:
            losses = measure_losses(self.source, budget.parts, self._at_four_bits, sequences, advance)
        while (choice := budget.raised(losses, other)) != raised:
            with self._progress.stage(f"Raising {len(choice)} of {len(losses)} matrices to q8"):
                self._graph, raised = self._import(self._ruled | choice), choice
            for name in {name for library in manifest.libraries for name in library.files}:
                (self._folder / name).unlink()
            manifest = self._compile(self._check(), manifest.rounding)
            needed = self._other_bytes(manifest)
            if weight_bytes(self._weights) + needed <= budget.size:
                break
            other = needed
        weights = (weight for part in (manifest, *manifest.towers.values()) for weight in part.weights)
        return manifest if any(w.format.bits == 4 for w in weights) else replace(manifest, quant="q8")

    def _other_bytes(self, manifest: Manifest) -> int:
        """Bounds the bytes beside the model's weights, taking the manifest's lists at their longest."""
        encoded = tuple(name for name, tensor in self.source.tensors.items() if tensor.encoding)
        recipe = self._options.recipe
        names = matrix_names(self._graph)
        record = None if recipe.calibrates is False else self._record(recipe.tokens, recipe.tokens, names)
        head = weight_bytes(module_weights(self._shipped)) - weight_bytes(self._weights)
        return head + other_bytes(self._folder, replace(manifest, requantized=encoded, calibration=record))

    def _at_four_bits(self, part: Part, _start: int, rows: Floats) -> Floats:
        form, columns = FORMATS["q4"], rows.shape[1]
        shifts = self._shifts.get(part, ())
        scale, importance = factors(shifts, columns), self.kept.importance.of(part, shifts)
        return dequantize(quantize(rows * scale, form, importance), form, columns) / scale

    @functools.cached_property
    def _shifts(self) -> dict[Part, Shifts]:
        return {part: weight.shifts for weight in self._weights for part in weight.parts}

    def _calibrate_by_default(self, plain: Manifest, meter: Meter) -> Manifest:
        """The user did not ask for it, so the plain rounding stays if calibration turns out no better."""
        fitted = [] if self.source.modality == "audio" else self._fitted  # a build has no speech to fit to
        tokens, note = default_effort(fitted, self._weights, meter.predicts_text)
        if note:
            self._progress.note(note)
        if not tokens:
            return plain
        try:
            manifest = self._calibrate(plain, meter, tokens, None)
            assert manifest.rounding and plain.rounding
            if manifest.rounding.loss <= plain.rounding.loss:
                return manifest
            reason = f"gave a KL divergence of {manifest.rounding.loss:.2g}, not {plain.rounding.loss:.2g}"
        except (InputOverflowError, GenerationError):
            reason = "overflowed"
        warnings.warn(
            f"Calibrating on the model's own text {reason}, so the weights are rounded without it. "
            "`--calibrate FILE` may do better, and --no-calibrate saves the time.",
            stacklevel=5,
        )
        self.spool.keep_only(set(self._weights) - set(self._fitted))
        return plain

    def _calibrate(
        self, manifest: Manifest, meter: Meter, tokens: int, sequences: NDArray[np.int32] | None
    ) -> Manifest:
        """Without `sequences`, a decoder writes up to so many tokens."""
        if sequences is None and self._encoder:
            sequences = self._samples.for_calibration(tokens)
        elif sequences is None:
            openings, length = self._samples.openings(tokens)
            count = len(openings) * length
            with self._progress.stage(f"Letting the model write {count} tokens", count) as advance:
                model = self._folder, replace(manifest, towers={}), self._shipped, self.spool
                sequences = write_own_text(*model, openings, length, advance)
        self.spool.keep_only(set(self._weights) - set(fitted := self._fitted))
        title = f"Calibrating on {sequences.size} tokens"
        with self._progress.stage(title, sum(math.prod(w.shape) for w in fitted)) as advance:

            def sink(weight: Weight, runs: list[list[Array]]) -> None:
                self.spool.add(weight, runs)
                advance(math.prod(weight.shape))

            unseen = calibrate(self._graph, self.source, self.kept, fitted, sequences, sink)
        record = self._record(sequences.size, tokens, unseen)
        return self._measured(meter, replace(manifest, calibration=record))

    def _record(self, tokens: int, limit: int, unseen: tuple[str, ...]) -> Calibration:
        text = self._options.recipe.text
        return Calibration(str(text.path) if text else "", text.sha256 if text else "", tokens, limit, unseen)

    def _store(self) -> None:
        weights, title = module_weights(self._shipped), f"Writing {self.kept.quant} weights"
        with self._progress.stage(title, sum(math.prod(w.shape) for w in weights)) as advance:
            shards = (
                self._ranks.files(self._folder, advance)
                if self._ranks
                else Shards(self._folder, advance, table_pieces(self._shipped))
            )
            for index, weight in enumerate(weights):
                self.spool.keep_only(weights[index:])
                shards.add(weight, self.spool.runs(weight))
            shards.flush()
        self.kept.keep_only(weights)


def _has_chosen_format(weight: Weight) -> bool:
    """The importer marks the names of routers, and of parameters that are not used as matrices."""
    return len(weight.shape) == 2 and not weight.name.endswith((":router", ":f32", ":flat"))


def _describe(graph: tvm.IRModule, source: SourceModel, options: BuildOptions) -> ModelInfo:
    inputs, outputs = source.input_vocab_size, shape_of(graph["head"].body)[1]
    if inputs < outputs:
        raise refusal(source, f"it predicts {outputs} tokens, but can read only {inputs} of them back")
    return ModelInfo(
        model_type=source.config.model_type,
        parameters=source.parameter_count,
        vocab_size=outputs,
        input_vocab_size=inputs,
        max_context=source.max_context,
        page_size=PAGE_SIZE,
        kv_dtype=options.kv_dtype,
        layers=attention_layers(graph),
        recurrent=recurrent_layers(graph),
        length_rule=source.rotary.rule,
    )
