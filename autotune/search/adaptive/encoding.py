"""Encodes a route as a boolean mask over the non-default settings of a space."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from autotune.space.knobs import Stage
from autotune.space.model_knobs import PRECISION
from autotune.space.routes import Route, Space

type Mask = NDArray[np.bool_]
type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.intp]

# Up to this many knobs, a route names them all, as trtexec's do.
_MAX_EXPLICIT_KNOBS = 6
# A space this small gives too few trials to separate cancelling effects, but extra fits and tests
# are cheap.
MAX_SMALL_SPACE_SETTINGS = 8


class RouteEncoder:
    """Converts between routes and masks, and holds each setting's prior effect probability."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._settings = [
            (name, value)
            for name, values in space.variable.items()
            for value in dict.fromkeys(values)
            if value != space.knobs[name].default
        ]
        self.names = [f"{name}={value}" for name, value in self._settings]
        self.is_small_space = len(self.names) <= MAX_SMALL_SPACE_SETTINGS
        self._index_by_name = {name: index for index, name in enumerate(self.names)}
        self._default_key = space.get_key(space.default_route)

        knobs = [space.knobs[name] for name, _ in self._settings]
        knob_names = [knob.name for knob in knobs]
        self.knob_indices: IndexArray = np.unique(knob_names, return_inverse=True)[1]
        self.runtime_mask: Mask = np.array([knob.stage is Stage.RUNTIME for knob in knobs], bool)
        self.lossy_mask: Mask = np.array([knob.lossy for knob in knobs], bool)
        self.rewrite_mask: Mask = np.array([knob.stage is Stage.MODEL for knob in knobs], bool)
        self.precision_mask: Mask = np.array([knob.name == PRECISION.name for knob in knobs], bool)
        # The prior falls with the setting count: in a large space, few affect any one model.
        sparse_prior = min(0.3, 1 / math.sqrt(len(knobs) or 1))
        self.prior: FloatArray = np.where(self.rewrite_mask | self.runtime_mask, 0.5, sparse_prior)

    def __len__(self) -> int:
        return len(self.names)

    def make_empty_mask(self) -> Mask:
        return np.zeros(len(self), bool)

    def encode_route(self, route: Route) -> Mask | None:
        """Returns the mask of `route`, or None if it is outside the space."""
        key = self._space.get_key(route)
        if not (self._default_key <= key and key - self._default_key <= self._index_by_name.keys()):
            return None
        mask = self.make_empty_mask()
        mask[[self._index_by_name[setting] for setting in key - self._default_key]] = True
        return mask

    def decode_mask(self, mask: Mask) -> Route:
        selected_values = dict(self._settings[index] for index in np.flatnonzero(mask))
        values = self._space.default_route.values | selected_values
        if len(values) > _MAX_EXPLICIT_KNOBS:
            values = {
                name: value
                for name, value in values.items()
                if name in selected_values or name in self._space.fixed
            }
        return Route.from_values(values)

    def toggle_setting(self, mask: Mask, setting_index: int | np.intp) -> Mask:
        """Returns a copy of `mask` with one setting inverted and its knob's other values off."""
        toggled_mask: Mask = mask & (self.knob_indices != self.knob_indices[setting_index])
        toggled_mask[setting_index] = not mask[setting_index]
        return toggled_mask
