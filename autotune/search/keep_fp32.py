"""Wraps a search, and finds nodes to keep in FP32 when a reduced precision is inaccurate."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from autotune.errors import Status
from autotune.model.analysis import ModelAnalysis
from autotune.search.base import Effect, Search
from autotune.search.sensitivity import NodeIndices, NodeSearchProgress, find_sensitive_nodes
from autotune.space.model_knobs import KEEP_FP32, PRECISION, SOURCE
from autotune.space.nodes import format_nodes
from autotune.space.outcome import Outcome
from autotune.space.precisions import PRECISIONS
from autotune.space.routes import Key, Route, Space

# The inner search is not asked while this many of its routes are blocked on a node search.
_MAX_BLOCKED_ROUTES = 16
# Up to this excess, any change to the kernels may bring an engine within the limit.
_MAX_MARGINAL_EXCESS = 1.5


class KeepFp32Search(Search):
    """The inner search sees only base routes: those without `-model:keep_fp32`.

    Nodes are searched on the precision route, which changes only the precision, so that another
    setting's error is not attributed to them. All state is derived from the outcomes told.
    """

    def __init__(
        self, inner_search: Search, space: Space, analysis: ModelAnalysis, worker_count: int = 1
    ) -> None:
        self._inner_search = inner_search
        self._space = space
        self._worker_count = worker_count
        self._operators = dict(analysis.convertible_nodes)
        self._fused_groups = analysis.fused_groups
        self._is_enabled = KEEP_FP32.name not in space.choices and bool(analysis.convertible_nodes)
        self._outcomes: dict[Key, Outcome] = {}
        self._asked_keys: set[Key] = set()
        # Base routes whose outcome has not been reported to the inner search.
        self._pending_routes: dict[Key, Route] = {}
        self._reported_keys: set[Key] = set()
        # The keys of the base routes asked or told.
        self._keys_by_precision: defaultdict[str, set[Key]] = defaultdict(set)
        self._inaccurate_precisions: set[str] = set()
        self._progress: dict[str, NodeSearchProgress] = {}

    def ask(self) -> Route | None:
        if not self._is_enabled:
            return self._inner_search.ask()
        while True:
            if ready_routes := self._list_ready_routes():
                route = ready_routes[0]
                self._asked_keys.add(self._space.get_key(route))
                self._record_route(route)
                return route
            blocked_count = sum(
                self._resolve_route(base_route) is None
                for base_route in self._pending_routes.values()
            )
            if (
                blocked_count >= _MAX_BLOCKED_ROUTES
                or (base_route := self._inner_search.ask()) is None
            ):
                return None
            self._pending_routes[self._space.get_key(base_route)] = base_route

    def tell(self, route: Route, outcome: Outcome) -> None:
        if not self._is_enabled:
            self._inner_search.tell(route, outcome)
            return
        self._outcomes[self._space.get_key(route)] = outcome
        self._record_route(route)
        self._progress.clear()
        base_route = _strip_fp32_nodes(route)
        if _is_inaccurate(outcome) and (precision := self._get_reduced_precision(base_route)):
            self._inaccurate_precisions.add(precision)
        if self._space.get_key(base_route) not in self._reported_keys:
            self._pending_routes.setdefault(self._space.get_key(base_route), base_route)
        for key, pending_route in list(self._pending_routes.items()):
            resolved_route = self._resolve_route(pending_route)
            if resolved_route is None:
                continue
            if resolved_outcome := self._get_outcome(resolved_route):
                del self._pending_routes[key]
                self._reported_keys.add(key)
                self._inner_search.tell(pending_route, resolved_outcome)

    def estimate_remaining_routes(self) -> int | None:
        route_count = self._inner_search.estimate_remaining_routes()
        probe_count = sum(
            len(self._get_progress(precision).probes) for precision in self._inaccurate_precisions
        )
        return None if route_count is None else route_count + probe_count

    def select_candidates(self, ranked_routes: Sequence[Route]) -> list[Route]:
        if not self._is_enabled:
            return self._inner_search.select_candidates(ranked_routes)
        best_routes: dict[Key, Route] = {}
        for route in ranked_routes:
            best_routes.setdefault(self._space.get_key(_strip_fp32_nodes(route)), route)
        candidates = self._inner_search.select_candidates(
            [_strip_fp32_nodes(route) for route in best_routes.values()]
        )
        return [best_routes[self._space.get_key(base_route)] for base_route in candidates]

    def estimate_effects(self, winner: Route) -> list[Effect]:
        return self._inner_search.estimate_effects(
            _strip_fp32_nodes(winner) if self._is_enabled else winner
        )

    def _record_route(self, route: Route) -> None:
        if KEEP_FP32.name not in route.values:
            self._keys_by_precision[self._get_reduced_precision(route)].add(
                self._space.get_key(route)
            )

    def _list_ready_routes(self) -> list[Route]:
        """Returns the unblocked routes that were neither asked nor told, probes first."""
        routes = []
        for precision in sorted(self._inaccurate_precisions, reverse=True):
            precision_route = self._make_precision_route(precision)
            for nodes in self._get_progress(precision).probes:
                routes.append(self._with_fp32_nodes(precision_route, nodes))
        for precision in sorted(self._inaccurate_precisions):
            if preferred := self._get_preferred(precision):
                routes.append(self._make_precision_route(preferred))
        for base_route in self._pending_routes.values():
            if (resolved_route := self._resolve_route(base_route)) is not None:
                routes.append(resolved_route)
        ready_routes = []
        for route in routes:
            key = self._space.get_key(route)
            if key not in self._asked_keys and key not in self._outcomes:
                ready_routes.append(route)
        return ready_routes

    def _resolve_route(self, base_route: Route) -> Route | None:
        """Returns the route to evaluate for `base_route`, or None during its node search."""
        precision = self._get_reduced_precision(base_route)
        outcome = self._get_outcome(base_route)
        if precision not in self._inaccurate_precisions or (
            outcome and not _is_inaccurate(outcome)
        ):
            return base_route
        progress = self._get_progress(precision)
        return self._with_fp32_nodes(base_route, progress.fp32_nodes) if progress.done else None

    def _get_progress(self, precision: str) -> NodeSearchProgress:
        if precision not in self._progress:
            self._progress[precision] = self._replay_node_search(precision)
        return self._progress[precision]

    def _replay_node_search(self, precision: str) -> NodeSearchProgress:
        precision_route = self._make_precision_route(precision)
        if preferred := self._get_preferred(precision):
            outcome = self._get_outcome(self._make_precision_route(preferred))
            if outcome is None or (
                _is_inaccurate(outcome) and not self._get_progress(preferred).done
            ):
                return NodeSearchProgress(done=False)
            if self._has_passed(preferred) or not _is_unrecoverable(
                outcome, self._get_progress(preferred)
            ):
                return NodeSearchProgress()
        precision_outcome = self._get_outcome(precision_route)
        if precision_outcome and 1 < (precision_outcome.excess or 0) <= _MAX_MARGINAL_EXCESS:
            # FP32 nodes slow every route, so skip the search if some route passes without them.
            if self._has_passed(precision):
                return NodeSearchProgress()
            if self._keys_by_precision[precision] - self._outcomes.keys():
                return NodeSearchProgress(done=False)
        return find_sensitive_nodes(
            self._operators,
            self._fused_groups,
            lambda nodes: self._get_outcome(self._with_fp32_nodes(precision_route, nodes)),
            self._worker_count,
        )

    def _has_passed(self, precision: str) -> bool:
        outcomes = map(self._outcomes.get, self._keys_by_precision[precision])
        return any(outcome and outcome.status == Status.OK for outcome in outcomes)

    def _get_preferred(self, precision: str) -> str | None:
        """Returns the precision of the space that must fail before `precision` is searched."""
        preferred = PRECISIONS[precision].preferred
        return preferred if preferred in self._space.choices[PRECISION.name] else None

    def _get_reduced_precision(self, route: Route) -> str:
        """Returns the reduced precision of `route`, or "" for the default precision.

        Also returns "" for a model variant, whose nodes are not those of the analysis.
        """
        values = route.values
        precision = values.get(PRECISION.name, PRECISION.default)
        is_variant = values.get(SOURCE.name, SOURCE.default) != SOURCE.default
        return "" if is_variant or precision == PRECISION.default else precision

    def _make_precision_route(self, precision: str) -> Route:
        return self._space.default_route.with_values({PRECISION.name: precision})

    def _with_fp32_nodes(self, base_route: Route, nodes: NodeIndices) -> Route:
        return (
            base_route.with_values({KEEP_FP32.name: format_nodes(nodes)}) if nodes else base_route
        )

    def _get_outcome(self, route: Route) -> Outcome | None:
        return self._outcomes.get(self._space.get_key(route))


def _strip_fp32_nodes(route: Route) -> Route:
    return Route.from_values(
        {name: value for name, value in route.values.items() if name != KEEP_FP32.name}
    )


def _is_inaccurate(outcome: Outcome) -> bool:
    """Ignores a failure on held-out requests only, since they must not influence the search."""
    return outcome.status == Status.WRONG_OUTPUTS and (outcome.excess or 0) > 1


def _is_unrecoverable(outcome: Outcome, progress: NodeSearchProgress) -> bool:
    return outcome.excess is None or (outcome.excess > 1 and not progress.fp32_nodes)
