"""Scores that compare attribution graphs or affinity matrices: DEPARA, RSA, DDS and CKA."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from depara.core.arrays import Floats, Mask
from depara.engine.requests import FlatGrams, LayerOutput, MapCosines, Maps, Request
from depara.errors import UsageError
from depara.options.base import Attribution, EdgeForm, NodeForm, Preset
from depara.options.scoring import GraphOptions
from depara.scores.base import Probe, Score, Scorer, ScoreResult, Target
from depara.scores.readout import Alignment
from depara.stats.kernels import (
    Centering,
    Comparison,
    compute_cosines,
    compute_gram,
    make_kernel_alignment,
    make_spearman_comparison,
)
from depara.tasks.labels import Labels

type Term = Callable[[LayerOutput], Floats]
"""Maps a candidate's layer to the estimates of one term of its score."""


@dataclass(frozen=True)
class Graph:
    """An attribution graph: one node per image, and one edge per pair. Either may be None."""

    nodes: Floats | None
    """The attribution maps of the first m images: (m, channels, size, size)."""
    edges: Floats | None
    """The affinities between all n images: (n, n)."""
    images: tuple[str, ...]
    """The names of the n images, which are in the order of the sample and not of the input."""


class GraphScore(Score):
    """The mean cosine of two graphs' nodes, the agreement of their edges, or both."""

    def make_map_request(
        self, probe: Probe, target: Labels | LayerOutput | None = None
    ) -> Maps | None:
        """Return the request for the nodes, or None if the score has no node term.

        Args:
            probe: The images.
            target: The labels or layer to align with. None requests a target model's own maps.
        """
        return None

    def make_feature_request(self, probe: Probe) -> Request | None:
        """Return the request that edges are computed from, or None without an edge term."""
        return None

    def compute_affinities(self, features: Floats) -> Floats:
        """Compute the edges, (n, n), from the result of :meth:`make_feature_request`."""
        raise NotImplementedError

    def make_comparison(self, target: Floats, subsets: Mask) -> Comparison:
        """Create the function that compares a layer's edges with the ``target`` edges."""
        return make_spearman_comparison(target, subsets)

    def make_edge_term(self, target: Target) -> Term | None:
        """Create the function that computes a layer's edge term, or None if there is none."""
        return None

    def combine_terms(self, node: Floats | None, edge: Floats | None) -> ScoreResult:
        """Combine the estimates of the ``node`` and ``edge`` terms into the score."""
        return ScoreResult(np.asarray(edge))

    def make_target_requests(self, probe: Probe) -> tuple[Request, ...]:
        return _collect_requests(self.make_feature_request(probe), self.make_map_request(probe))

    def build_graph(self, layer: LayerOutput, probe: Probe) -> Graph:
        """Build the unaligned graph of a layer extracted with :meth:`make_target_requests`."""
        maps = self.make_map_request(probe)
        features = self.make_feature_request(probe)
        return Graph(
            layer[maps] if maps else None,
            self.compute_affinities(layer[features]) if features else None,
            tuple(entry.name for entry in probe.sample.entries),
        )

    def make_scorer(self, target: Target) -> Scorer:
        probe = target.probe
        cosine_request = self._make_cosine_request(target)
        edge_term = self.make_edge_term(target)

        def evaluate(layer: LayerOutput) -> ScoreResult:
            node = probe.jackknife.mean(layer[cosine_request]) if cosine_request else None
            return self.combine_terms(node, edge_term(layer) if edge_term else None)

        return Scorer(_collect_requests(self.make_feature_request(probe), cosine_request), evaluate)

    def _make_cosine_request(self, target: Target) -> MapCosines | None:
        """Return the node term's request. For labels, a surrogate model gives the target maps."""
        probe = target.probe
        source = target.source
        maps = self.make_map_request(probe, source)
        target_maps = self.make_map_request(probe)
        if not (maps and target_maps):
            return None
        if isinstance(source, Labels):
            from depara.scores.surrogate import compute_surrogate_maps

            nodes = compute_surrogate_maps(probe, source, maps, target.engine)
        else:
            nodes = source[target_maps]
        return MapCosines(maps.images, maps.attribution, maps.form, nodes, readout=maps.readout)


@dataclass(kw_only=True)
class EdgeScore(GraphScore):
    """A graph score whose edges are cosines between image features, or aligned affinities."""

    edges: EdgeForm = GraphOptions.edges

    @property
    def centering(self) -> Centering:
        """The centering that is applied to features before their inner products."""
        return "none"

    def make_feature_request(self, probe: Probe) -> Request:
        return FlatGrams(probe.images, self.centering) if self.edges == "flat" else probe.pooled

    def compute_affinities(self, features: Floats) -> Floats:
        return compute_cosines(self.compute_inner_products(features))

    def compute_inner_products(self, features: Floats) -> Floats:
        """Compute the Gram matrix of the centered features: (n, n)."""
        if self.edges == "flat":
            return features.astype(float)
        return np.asarray(compute_gram(features.astype(float), self.centering))

    def make_edge_term(self, target: Target) -> Term:
        probe = target.probe
        source = target.source
        features = self.make_feature_request(probe)
        if self.edges == "aligned":
            # By value, not by rank: most pairs are of different classes, and their order is noise.
            alignment = Alignment.from_target(source, probe)
            correlate = make_kernel_alignment(alignment.target_edges, probe.jackknife.subsets)
            return lambda layer: correlate(alignment.compute_edges(layer))
        if isinstance(source, Labels):
            edges = source.image_task.compute_affinities(source.values)
        else:
            edges = self.compute_affinities(source[features])
        compare = self.make_comparison(edges, probe.jackknife.subsets)
        return lambda layer: compare(self.compute_affinities(layer[features]))


@dataclass(kw_only=True)
class FlatEdgeScore(EdgeScore):
    """An unaligned edge score that uses the flattened output unless ``edges`` is set."""

    edges: EdgeForm = "flat"

    def __post_init__(self) -> None:
        if self.edges == "aligned":
            raise UsageError("--edges aligned is for depara and edges-only. Use pooled or flat.")


def _collect_requests(features: Request | None, maps: Maps | None) -> tuple[Request, ...]:
    return tuple(dict.fromkeys(filter(None, (features, maps and maps.dependency, maps))))


@dataclass(kw_only=True)
class NodesOnly(GraphScore):
    """The node term: mean_p cos(node_p, target node_p), where a node is an attribution map."""

    nodes: NodeForm = GraphOptions.nodes
    node_images: int | Literal["all"] = GraphOptions.node_images
    attribution: Attribution = GraphOptions.attribution
    preset: Preset | None = None
    """The preset that ``create_score`` took the other fields' defaults from."""

    def make_map_request(self, probe: Probe, target: Labels | LayerOutput | None = None) -> Maps:
        node_count = None if self.node_images == "all" else self.node_images
        images = probe.images.select_rows(range(len(probe.sample))[:node_count])
        readout = Alignment.from_target(target, probe) if self.nodes == "aligned" else None
        return Maps(images, self.attribution, self.nodes, readout=readout)

    def combine_terms(self, node: Floats | None, edge: Floats | None) -> ScoreResult:
        assert node is not None
        return ScoreResult(node, node=float(node[0]))


@dataclass(kw_only=True)
class EdgesOnly(EdgeScore):
    """The edge term: the correlation of the pairwise image affinities with the target's."""

    z_score: bool | None = None
    preset: Preset | None = None

    def __post_init__(self) -> None:
        if self.edges == "aligned" and self.z_score is not None:
            raise UsageError(
                "--z-score has no effect on --edges aligned. Give --edges pooled or flat."
            )
        if self.edges != "aligned" and self.z_score is None:
            self.z_score = True

    @property
    def centering(self) -> Centering:
        return "units" if self.z_score else "none"

    def combine_terms(self, node: Floats | None, edge: Floats | None) -> ScoreResult:
        assert edge is not None
        return ScoreResult(edge, edge=float(edge[0]))


@dataclass(kw_only=True)
class Depara(NodesOnly, EdgesOnly):
    """DEPARA (Song et al., 2020): node + λ · edge.

    An aligned graph's score is divided by 1 + λ, so that a perfect match scores 1.
    """

    lambda_: float = GraphOptions.lambda_

    def combine_terms(self, node: Floats | None, edge: Floats | None) -> ScoreResult:
        assert node is not None
        assert edge is not None
        scale = 1 + self.lambda_ if "aligned" in (self.nodes, self.edges) else 1
        return ScoreResult(
            (node + self.lambda_ * edge) / scale, node=float(node[0]), edge=float(edge[0])
        )


class Cka(FlatEdgeScore):
    """Debiased linear centered kernel alignment: the cosine of the U-centered Gram matrices."""

    def compute_affinities(self, features: Floats) -> Floats:
        return self.compute_inner_products(features)

    def make_comparison(self, target: Floats, subsets: Mask) -> Comparison:
        return make_kernel_alignment(target, subsets)


class Dds(FlatEdgeScore):
    """Duality diagram similarity (Dwivedi et al., 2020).

    It is the cosine between the U-centered cosine matrices of standardized features.
    """

    @property
    def centering(self) -> Centering:
        return "units"

    def make_comparison(self, target: Floats, subsets: Mask) -> Comparison:
        return make_kernel_alignment(target, subsets)


class Rsa(FlatEdgeScore):
    """Representational similarity analysis.

    It is Spearman's ρ between two matrices of Pearson correlations between images.
    """

    @property
    def centering(self) -> Centering:
        return "images"
