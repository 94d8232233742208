"""A build's ranks: their graphs, their check, their libraries and their files of weights."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import tvm

from tvm_stack.artifact.manifest import GRAPH_FILE, ModelInfo, Rank, rank_folder
from tvm_stack.artifact.profiles import Profile
from tvm_stack.artifact.weights import Weight
from tvm_stack.backends.base import Backend
from tvm_stack.building.check import check_graph
from tvm_stack.building.options import BuildOptions
from tvm_stack.building.targets import Compiling, compile_ranks
from tvm_stack.compiler.parallel.cuts import Array, Cut
from tvm_stack.compiler.parallel.plan import Plan
from tvm_stack.compiler.parallel.shard import Shard, joined, shard
from tvm_stack.compiler.passes.layout import split_head
from tvm_stack.compiler.passes.tables import Pieces, cut_tables, table_pieces
from tvm_stack.compiler.pipeline import PassRunner
from tvm_stack.errors import BuildError
from tvm_stack.formats import FORMATS
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.ir.calls import attention_layers, module_weights
from tvm_stack.ir.graph import Graph
from tvm_stack.quant.budget import weight_bytes
from tvm_stack.quant.store import Shards, Shifted, WeightSource, held_by_format

_MOST_COPIES = 1.25  # past this many times the weights, a build warns


class CutSource:
    """The values of whole weights, and of their parts by name."""

    def __init__(self, source: WeightSource, cuts: Mapping[str, Cut]) -> None:
        self._source, self._cuts = source, cuts

    def slices(self, weight: Weight) -> Iterator[Array]:
        if (cut := self._cuts.get(weight.name)) is None:
            return self._source.slices(weight)
        runs = ([rows] for rows in self._source.slices(cut.whole))
        return (np.ascontiguousarray(rows) for (rows,) in cut.apply(runs, FORMATS["f32"]))


class Ranks:
    def __init__(self, main: tvm.IRModule, model: ModelInfo, options: BuildOptions) -> None:
        """`main` is the fused graph, before its head is split off. What cannot be split is refused here."""
        self._model, count = model, options.ranks
        if kinds := ", ".join(sorted({layer.op for layer in model.recurrent})):
            raise BuildError(
                f"This model has recurrent layers ({kinds}), which cannot be split among ranks. "
                "Build it without --tensor-parallel."
            )
        if count > (heads := min(layer.heads for layer in model.layers)):
            raise BuildError(
                f"--tensor-parallel is {count}, and the model has {heads} attention heads. "
                f"Each rank needs one, so choose at most {heads}."
            )
        self._plan = plan = Plan(Graph(main["main"]), count)
        if not plan.columns:
            raise BuildError(
                f"No matrix of this model can be split among {count} ranks. "
                + (
                    "They have fewer groups of 32 columns than that, or for a K-quant of 256:"
                    "  choose fewer ranks, or a float --quant."
                    if plan.unsplit
                    else "An op inside each block needs its whole width. Leave --tensor-parallel out."
                )
            )
        self._shards = [shard(plan, index) for index in range(count)]
        if len({tuple(each.sums) for each in self._shards}) > 1:
            raise BuildError(
                f"This model's {count} ranks would not add up the same values. Try another count."
            )
        self._graphs = []
        for index, each in enumerate(self._shards):
            passes = PassRunner(options.dump and options.dump / rank_folder(index) / "graph")
            passes.record(each.module, "Shard")
            self._graphs.append(passes.run(each.module, [split_head]))
        self._warn_of_copies(module_weights(main))

    def check(self, source: SourceModel) -> float:
        together = joined(self._plan)
        weights = CutSource(Shifted(source), together.cuts)
        return check_graph(split_head(together.module), source, self._model, weights=weights)

    def compile(self, backends: dict[Profile, Backend], folder: Path, how: Compiling) -> tuple[Rank, ...]:
        graphs = [cut_tables(graph) for graph in self._graphs]
        for index, graph in enumerate(graphs):
            (own := folder / rank_folder(index)).mkdir()
            (own / GRAPH_FILE).write_text(tvm.ir.save_json(graph), encoding="utf-8")
        libraries = compile_ranks(len(self._graphs), backends, folder, how)
        return tuple(
            Rank(own, tuple(module_weights(graph)), attention_layers(graph))
            for own, graph in zip(libraries, graphs, strict=True)
        )

    def files(self, folder: Path, advance: Callable[[int], None]) -> "RankFiles":
        whole = {weight.name for graph in self._graphs for weight in module_weights(graph)}
        pieces = {weight: own for graph in self._graphs for weight, own in table_pieces(graph).items()}
        return RankFiles(folder, advance, whole, self._shards, pieces)

    def _warn_of_copies(self, weights: list[Weight]) -> None:
        """Beyond the embeddings and the head, which are not divided."""
        vocabulary = {self._model.vocab_size, self._model.input_vocab_size}

        def size(some: list[Weight]) -> int:
            return weight_bytes(weight for weight in some if weight.shape[0] not in vocabulary)

        copies, total = sum(size(module_weights(graph)) for graph in self._graphs), size(weights)
        if copies > _MOST_COPIES * total:
            warnings.warn(
                f"The {len(self._graphs)} ranks hold {copies / total:.1f} times the layers' weights, "
                "since some heads or matrices cannot be divided so. Fewer ranks may do as well.",
                stacklevel=2,
            )


class RankFiles:
    """Stores weights like `Shards`: once if the ranks take one whole, or else in each rank's folder."""

    def __init__(
        self,
        folder: Path,
        advance: Callable[[int], None],
        whole: set[str],
        shards: list[Shard],
        pieces: Pieces,
    ) -> None:
        self._advance, self._whole, self._shards = advance, whole, shards
        self._common = Shards(folder, lambda _: None, pieces)
        self._own = [
            Shards(folder / rank_folder(index), lambda _: None, pieces) for index in range(len(shards))
        ]

    def add(self, weight: Weight, runs: Iterable[list[Array]]) -> None:
        with held_by_format(weight):
            runs = list(runs)
        if weight.name in self._whole:
            self._common.add(weight, runs)
        for files, each in zip(self._own, self._shards, strict=True):
            for name, cut in each.cuts.items():
                if cut.whole.name == weight.name:
                    files.add(cut.weight(name), cut.apply(runs, weight.format))
        self._advance(math.prod(weight.shape))

    def flush(self) -> None:
        for files in (self._common, *self._own):
            files.flush()
