"""The adaptive search: what to propose next, and when to stop."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter

import numpy as np

from autotune.search.adaptive import results
from autotune.search.adaptive.design import GroupTestDesign
from autotune.search.adaptive.encoding import MAX_SMALL_SPACE_SETTINGS, Mask, RouteEncoder
from autotune.search.adaptive.failure_model import FailureModel
from autotune.search.adaptive.observations import EncodedTrial, Observations
from autotune.search.adaptive.optima import predict_optima
from autotune.search.adaptive.posterior import NO_EFFECTS, Posterior, make_main_effects_sample
from autotune.search.base import Effect, Search
from autotune.space.outcome import Outcome
from autotune.space.routes import Key, Route, Space, get_build_key

# Builds reserved, at the end of the budget, for the predicted optima.
_RESERVED_BUILDS = 2
# A timeout can end the sweep at any time, so a route that contains only settings with estimated
# gain is proposed once in this many trials.
_PRUNED_ROUTE_INTERVAL = 24
_TIE_RATIO = 1.02


class AdaptiveSearch(Search):
    """Each proposal depends only on the seed, the told trials and the pending routes."""

    def __init__(self, space: Space, *, seed: int, max_builds: int | None) -> None:
        self._space = space
        self._encoder = RouteEncoder(space)
        self._seed = seed % (1 << 64)
        self._max_builds = math.inf if max_builds is None else max_builds
        # Propose no more routes than the `full` search, and not many more than one per setting.
        combination_count = math.prod(map(len, space.variable.values()))
        includes_default = all(
            space.knobs[name].default in values for name, values in space.variable.items()
        )
        self._total_route_count = combination_count + (not includes_default)
        self._max_routes = min(self._total_route_count, 12 + 3 * len(self._encoder) // 2)

        self._trials: list[EncodedTrial] = []
        self._pending_masks: dict[Key, Mask] = {}
        self._known_keys: set[Key] = set()
        self._build_keys = {get_build_key(space.get_key(space.default_route))}
        self._last_sample = NO_EFFECTS
        self._cached_posterior: tuple[int, Posterior] | None = None

    def ask(self) -> Route | None:
        if len(self._known_keys) >= self._total_route_count:
            return None
        for mask in self._generate_proposals():
            route = self._encoder.decode_mask(mask)
            key = self._space.get_key(route)
            is_within_budget = (
                len(self._build_keys) < self._max_builds or get_build_key(key) in self._build_keys
            )
            if is_within_budget and key not in self._known_keys:
                self._record_route_key(key)
                self._pending_masks[key] = mask
                return route
        return None

    def tell(self, route: Route, outcome: Outcome) -> None:
        key = self._space.get_key(route)
        mask = self._encoder.encode_route(route)
        self._pending_masks.pop(key, None)
        self._record_route_key(key)
        if mask is None or not len(mask):
            return
        self._trials.append(EncodedTrial(mask, outcome))
        self._last_sample = self._fit_posterior().last_sample

    def select_candidates(self, ranked_routes: Sequence[Route]) -> list[Route]:
        scores = {
            trial.mask.tobytes(): trial.outcome.score for trial in self._trials if trial.has_score
        }
        routes = []
        masks = []
        route_scores = []
        for route in ranked_routes:
            mask = self._encoder.encode_route(route)
            if mask is not None and (score := scores.get(mask.tobytes())):
                routes.append(route)
                masks.append(mask)
                route_scores.append(score)
        if not routes:
            return list(ranked_routes)
        order = results.rank_candidates(
            self._fit_posterior(), np.array(masks), np.log(route_scores)
        )
        return [routes[index] for index in order]

    def estimate_effects(self, winner: Route) -> list[Effect]:
        if not any(trial.passed and trial.has_score for trial in self._trials):
            return []
        encoder = self._encoder
        posterior = self._fit_posterior()
        selected_mask = predict_optima(posterior, FailureModel(encoder, self._trials)).unpruned
        if (winner_mask := encoder.encode_route(winner)) is not None:
            # Of two values with similar scores, the model may prefer the one not in `winner`.
            common_knobs = np.intersect1d(
                encoder.knob_indices[selected_mask], encoder.knob_indices[winner_mask]
            )
            selected_mask = np.where(
                np.isin(encoder.knob_indices, common_knobs), winner_mask, selected_mask
            )
            # The precision is selected from its measured scores, independently of the model.
            selected_mask |= winner_mask & encoder.precision_mask
        return results.fit_effects(posterior, selected_mask)

    def _record_route_key(self, key: Key) -> None:
        self._known_keys.add(key)
        self._build_keys.add(get_build_key(key))

    def _fit_posterior(self) -> Posterior:
        trial_count = len(self._trials)
        if self._cached_posterior is None or self._cached_posterior[0] != trial_count:
            observations = Observations(self._encoder, self._trials)
            rng = np.random.default_rng([self._seed, trial_count])
            # Early trials can trap the sampler in a mode of spurious pairs, so also restart it.
            initial_samples = [self._last_sample, NO_EFFECTS]
            if np.count_nonzero(~observations.no_op_settings) <= MAX_SMALL_SPACE_SETTINGS:
                # Effects that cancel fit only together, and the sampler adds one at a time.
                initial_samples.append(make_main_effects_sample(~observations.no_op_settings))
            posteriors = (
                Posterior(self._encoder, observations, initial_sample, rng)
                for initial_sample in initial_samples
            )
            self._cached_posterior = trial_count, max(posteriors, key=attrgetter("log_posterior"))
        return self._cached_posterior[1]

    def _generate_proposals(self) -> Iterator[Mask]:
        """Yields masks in order of preference, including some already asked or told."""
        encoder = self._encoder
        # The precision is selected first, since every other effect depends on it.
        precision_masks = [
            encoder.toggle_setting(encoder.make_empty_mask(), index)
            for index in np.flatnonzero(encoder.precision_mask).tolist()
        ]
        yield from (encoder.make_empty_mask(), *precision_masks)
        if not encoder.precision_mask.all():
            precision = self._select_precision(precision_masks)
            for mask in self._generate_tests():
                yield np.where(encoder.precision_mask, precision, mask)

    def _select_precision(self, precision_masks: list[Mask]) -> Mask:
        """Returns the mask of the most accurate precision within _TIE_RATIO of the fastest.

        Returns `precision_masks[0]`, the most likely choice, until its outcome is known.
        """
        if precision_masks and not any(
            np.array_equal(trial.mask, precision_masks[0]) for trial in self._trials
        ):
            return precision_masks[0]
        precision_mask = self._encoder.precision_mask
        # A precision that narrowly fails the accuracy check alone may pass with other settings.
        passing_precisions = {
            (trial.mask & precision_mask).tobytes() for trial in self._trials if trial.passed
        }
        precision_trials = (
            trial for trial in self._trials if trial.mask.tobytes() in passing_precisions
        )
        scores = [
            (trial.outcome.score or 0, trial)
            for trial in precision_trials
            if trial.passed or trial.has_score
        ]
        best_score = min((score for score, _ in scores), default=0)
        tied_trials = [trial for score, trial in scores if score <= best_score * _TIE_RATIO]
        best_trial = min(tied_trials, key=lambda trial: trial.outcome.excess or 0, default=None)
        return best_trial.mask if best_trial else self._encoder.make_empty_mask()

    def _generate_tests(self) -> Iterator[Mask]:
        encoder = self._encoder
        rng = np.random.default_rng([self._seed, len(self._trials), len(self._known_keys)])
        if self._trials and not any(trial.passed for trial in self._trials):
            if len(self._known_keys) < self._max_routes:
                yield from self._generate_fallback_routes(rng)
            return
        posterior = self._fit_posterior()
        failure_model = FailureModel(encoder, self._trials)
        pruned, unpruned = predict_optima(posterior, failure_model)
        pending_masks = np.array([*self._pending_masks.values()], bool).reshape(-1, len(encoder))
        design = GroupTestDesign(posterior, failure_model, pruned, pending_masks)

        if len(self._known_keys) >= self._max_routes:
            # At the route limit, only the predicted optimum is still proposed.
            if not len(pending_masks):
                yield pruned
            return
        observations = posterior.observations
        if encoder.runtime_mask.any() and observations.passed.any():
            best_index = observations.log_ratios[observations.passed].argmin()
            best_mask = observations.masks[observations.passed][best_index]
            yield from design.generate_group_tests(
                encoder.runtime_mask, np.where(encoder.runtime_mask, pruned, best_mask), rng
            )

        testable_mask = ~encoder.runtime_mask & ~encoder.precision_mask
        remaining_count = min(
            self._max_builds - len(self._build_keys), self._max_routes - len(self._known_keys)
        )
        reserved_count = min(_RESERVED_BUILDS, (min(self._max_builds, self._max_routes) - 1) // 4)
        if remaining_count > reserved_count:
            recent_masks = [
                *(trial.mask for trial in self._trials[-_PRUNED_ROUTE_INTERVAL:]),
                *pending_masks,
            ]
            if all((mask & ~pruned).any() for mask in recent_masks):
                yield pruned
            yield from design.generate_group_tests(testable_mask, pruned, rng)
            if not len(pending_masks) or all((mask & ~unpruned).any() for mask in pending_masks):
                yield from (pruned, unpruned)
            if len(pending_masks) < len(self._trials):
                yield from design.generate_single_setting_tests(testable_mask)
                yield from self._generate_crossovers(testable_mask)
        elif not len(pending_masks):
            yield from (unpruned, pruned)
            yield from design.generate_group_tests(testable_mask, pruned, rng)

    def _generate_crossovers(self, eligible_mask: Mask) -> Iterator[Mask]:
        """Yields the fastest route plus each setting that gained alone, ignoring the model."""
        scored_masks = [
            (trial.outcome.score or 0, trial.mask) for trial in self._trials if trial.passed
        ]
        if not scored_masks:
            return
        baseline_score = min(
            (score for score, mask in scored_masks if not (mask & eligible_mask).any()), default=0
        )
        max_tied_score = _TIE_RATIO * min(score for score, _ in scored_masks)
        tied_masks = [mask for score, mask in scored_masks if score <= max_tied_score]
        for score, mask in scored_masks:
            setting_indices = np.flatnonzero(mask & eligible_mask)
            if score * _TIE_RATIO < baseline_score and len(setting_indices) == 1:
                best_mask = min(tied_masks, key=np.count_nonzero)
                if best_mask[setting_indices[0]]:
                    yield best_mask
                else:
                    yield self._encoder.toggle_setting(best_mask, setting_indices[0])

    def _generate_fallback_routes(self, rng: np.random.Generator) -> Iterator[Mask]:
        """Yields groups of the least tested settings, for when no route has passed."""
        encoder = self._encoder
        trial_counts = np.sum(
            [trial.mask for trial in self._trials] + [*self._pending_masks.values()], axis=0
        )
        group_size = 1 + len(encoder) // 16
        for attempt in range(32):
            mask = encoder.make_empty_mask()
            order = np.argsort(trial_counts / (1 + attempt) + rng.random(len(encoder)))
            for setting_index in order[: group_size + attempt // 4]:
                mask = encoder.toggle_setting(mask, setting_index)
            yield mask
