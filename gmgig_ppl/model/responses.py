"""The family of each output, and the sample sites of the families' parameters."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import numpyro
import numpyro.distributions as dist

from gmgig_ppl import limits
from gmgig_ppl.backend import Array, get_array_namespace
from gmgig_ppl.data.observations import Observations
from gmgig_ppl.data.validation import validate_responses, validate_trials
from gmgig_ppl.model.cell_families import CellFamilies, CellGroup
from gmgig_ppl.model.families import Family, FamilySpec
from gmgig_ppl.model.families.base import LEVELS, TRIALS, FamilyParameter

# The parameter that replaces R if the outputs have different families.
RESIDUAL_SCALE = "residual_scale"
_RESIDUAL_SCALE_FRACTION = 0.6  # its prior median, in units of the output
_RESIDUAL_SCALE_LOG_SD = 1.5

Levels = tuple[tuple[float, ...], ...]  # the categories of each output; empty if it is not ordinal


class ParameterPrior(NamedTuple):
    """An estimated log-normal prior, which replaces that of a `FamilyParameter`."""

    name: str
    median: float
    log_sd: float


class ParameterSite(NamedTuple):
    """A site (n,) with one `FamilyParameter` of every output that has it, in their order."""

    positions: np.ndarray  # (outputs, width): each value's position in the site, padded with n
    log_median: np.ndarray  # (n,)
    log_sd: np.ndarray  # (n,)
    is_vector: bool
    is_orthogonal: bool
    is_pooled: bool

    @classmethod
    def from_parameters(cls, parameters: dict[int, FamilyParameter], output_count: int) -> Self:
        sizes = np.zeros(output_count, int)
        sizes[list(parameters)] = [1 if x.size is None else x.size for x in parameters.values()]
        is_used = np.arange(sizes.max()) < sizes[:, None]
        index = np.full(is_used.shape, sizes.sum())
        index[is_used] = np.arange(sizes.sum())
        priors = [(np.log(x.median), x.log_sd) for x in parameters.values()]
        log_median, log_sd = np.repeat(priors, sizes[list(parameters)], 0).T.copy()
        first = next(iter(parameters.values()))
        return cls(
            index, log_median, log_sd, first.size is not None, first.is_orthogonal, first.is_pooled
        )

    @property
    def size(self) -> int:
        return len(self.log_median)

    @property
    def is_used(self) -> np.ndarray:
        """False at the padding of `positions`."""
        return self.positions < self.size

    def to_table(self, values: Array, padding: float = 0.0) -> Array:
        """Return the `values` (n,) of the site by output, (outputs, width)."""
        return get_array_namespace(values).append(values, padding)[self.positions]


@dataclass(frozen=True)
class ResponseModel:
    """The distribution of each cell given its predictor. Hashable.

    If there is one output, every task has it: in long form, or if the tasks need not be told apart.
    """

    families: tuple[Family, ...]  # by output
    levels: Levels
    units: tuple[float, ...]  # of each output if the families differ, and otherwise empty
    priors: tuple[ParameterPrior, ...] = ()

    @classmethod
    def from_spec(
        cls,
        spec: FamilySpec,
        outputs: tuple[Hashable, ...] | None,
        levels: Levels | None,
        task_scale: np.ndarray | None = None,
    ) -> Self:
        """`outputs` is None in long form. Without `task_scale`, each output has the unit 1."""
        families = spec.list_families(outputs)
        levels = levels or ((),) * len(families)
        if len(set(families)) > 1:
            units = np.ones(len(families)) if task_scale is None else task_scale
            return cls(families, levels, tuple(units.tolist()))
        if families[0].list_parameters(levels[0]):
            return cls(families, levels, ())
        return cls(families[:1], levels[:1], ())

    @classmethod
    def from_observations(
        cls, spec: FamilySpec, observations: Observations, tasks: tuple[Hashable, ...]
    ) -> Self:
        """Take the levels of each ordinal output from its observed responses."""
        outputs = tasks if observations.task is None else None
        columns = observations.Y.reshape(observations.row_count, -1).T
        masks = observations.observed_mask.reshape(observations.row_count, -1).T
        levels = tuple(
            _find_levels(columns[index][masks[index]], f"Task {tasks[index]!r}" if outputs else "Y")
            if family.has_levels
            else ()
            for index, family in enumerate(spec.list_families(outputs))
        )
        return cls.from_spec(spec, outputs, levels)

    @property
    def is_shared(self) -> bool:
        """Whether all tasks have one family and the same parameters."""
        return len(self.families) == 1

    @property
    def has_scale(self) -> bool:
        """Whether R holds the squared residual scales."""
        return not self.units and self.families[0].has_scale

    @property
    def is_gaussian(self) -> bool:
        return not self.units and self.families[0].is_gaussian

    @property
    def is_log_concave(self) -> bool:
        return all(family.is_log_concave for family in self._outputs_by_family)

    @cached_property
    def _outputs_by_family(self) -> dict[Family, np.ndarray]:
        outputs: dict[Family, list[int]] = {}
        for output, family in enumerate(self.families):
            outputs.setdefault(family, []).append(output)
        return {family: np.array(indices) for family, indices in outputs.items()}

    @cached_property
    def _level_table(self) -> np.ndarray:
        width = max(map(len, self.levels))
        return np.array([(*levels, *(np.inf,) * (width - len(levels))) for levels in self.levels])

    def _list_parameters(self, output: int) -> list[FamilyParameter]:
        family = self.families[output]
        priors = {prior.name: prior._asdict() for prior in self.priors}
        parameters = [
            parameter._replace(**priors.get(parameter.name, {}))
            for parameter in family.list_parameters(self.levels[output])
        ]
        if not (self.units and family.has_scale):
            return parameters
        median = _RESIDUAL_SCALE_FRACTION * self.units[output]
        return [FamilyParameter(RESIDUAL_SCALE, median, _RESIDUAL_SCALE_LOG_SD), *parameters]

    @cached_property
    def _all_parameter_sites(self) -> dict[str, ParameterSite]:
        by_name: dict[str, dict[int, FamilyParameter]] = {}
        for output in range(len(self.families)):
            for parameter in self._list_parameters(output):
                by_name.setdefault(parameter.name, {})[output] = parameter
        return {
            name: ParameterSite.from_parameters(parameters, len(self.families))
            for name, parameters in by_name.items()
        }

    @property
    def parameter_sites(self) -> dict[str, ParameterSite]:
        return {name: site for name, site in self._all_parameter_sites.items() if site.size}

    @property
    def site_names(self) -> list[str]:
        """The names of `parameter_sites`, and of the sites in a user's functions."""
        latent_names = (name for family in self._outputs_by_family for name in family.latent_sites)
        return [*self.parameter_sites, *latent_names]

    def get_prior_medians(self) -> dict[str, Array]:
        """Return a value for each of `site_names`."""
        values: dict[str, Array] = {
            name: np.exp(site.log_median) for name, site in self.parameter_sites.items()
        }
        for family in self._outputs_by_family:
            values |= {name: site.value for name, site in family.latent_sites.items()}
        return values

    def estimate_parameters(self, observations: Observations) -> dict[str, Array]:
        """Return an initial value for each of `parameter_sites`: any estimated prior's median."""
        values = {name: np.exp(site.log_median) for name, site in self.parameter_sites.items()}
        weights = np.asarray(observations.observed_mask.T * observations.row_weights)
        weights = weights.reshape(len(self.families) if values else 1, -1)
        columns = np.asarray(observations.Y.T).reshape(weights.shape)
        for output, family in enumerate(self.families if values else ()):
            is_observed = weights[output] > 0
            estimates = family.estimate_parameters(
                columns[output, is_observed], weights[output, is_observed], self.levels[output]
            )
            for name in (estimates.keys() & values.keys()) - {prior.name for prior in self.priors}:
                site = self.parameter_sites[name]
                values[name][site.positions[output, site.is_used[output]]] = estimates[name]
        return dict(values)

    def sample_parameters(self) -> dict[str, Array]:
        """Declare `parameter_sites` in a NumPyro model."""
        return {
            name: numpyro.sample(
                name, dist.LogNormal(site.log_median.copy(), site.log_sd.copy()).to_event(1)
            )
            for name, site in self.parameter_sites.items()
        }

    def bind(
        self,
        sites: Mapping[str, Array],
        scale: Array,
        trials: Array | None = None,
        task: Array | None = None,
    ) -> CellFamilies:
        """Return the families of some cells.

        Args:
            sites: The value of each of `parameter_sites`. A user's function samples any of its own
                sites that this lacks.
            scale: The root of each cell's residual variance in R.
            trials: Each cell's number of trials, which may be NaN where it is not used.
            task: The task at each position of the cells' last axis. By default all, in order.
        """
        outputs = np.arange(len(self.families))
        if task is not None and not self.is_shared:
            outputs = np.asarray(task)
        groups = []
        for family, family_outputs in self._outputs_by_family.items():
            index = np.flatnonzero(np.isin(outputs, family_outputs)) if self.units else None
            group = CellGroup(
                family, index, outputs if index is None else outputs[index], scale, {}
            )
            parameters = {name: sites[name] for name in family.latent_sites if name in sites}
            for parameter in self._list_parameters(family_outputs[0]):
                site = self._all_parameter_sites[parameter.name]
                table = site.to_table(sites[parameter.name] if site.size else np.zeros(0))
                parameters[parameter.name] = table[
                    group.outputs, slice(None) if site.is_vector else 0
                ]
            if family.has_levels:
                parameters[LEVELS] = self._level_table[group.outputs]
            if family.has_trials:
                if trials is None:
                    raise ValueError("The binomial likelihood needs trials=.")
                parameters[TRIALS] = get_array_namespace(trials).nan_to_num(group.take(trials))
            group_scale = parameters.pop(RESIDUAL_SCALE, group.take(scale))
            groups.append(group._replace(scale=group_scale, parameters=parameters))
        return CellFamilies(tuple(groups))

    def bind_rows(
        self, sites: Mapping[str, Array], variances: Array, rows: Observations
    ) -> CellFamilies:
        """Return the families of the cells of `rows.Y`, given the diagonal of R, (d,)."""
        variances = variances if rows.task is None else variances[rows.task]
        if rows.precisions is not None:
            variances = variances * rows.split_weights(self.has_scale)[1]
        return self.bind(sites, variances**0.5, rows.trials, rows.task)

    def locate_trials(self, rows: Observations) -> np.ndarray:
        """Return a mask, which broadcasts with `rows.Y`, of the cells whose family has trials."""
        has_trials = np.array([family.has_trials for family in self.families])
        return has_trials if rows.task is None or self.is_shared else has_trials[rows.task]

    def validate(self, observations: Observations, tasks: Sequence[Hashable]) -> None:
        """Raise a `ValueError` that locates the first invalid number of trials or response."""
        cells = self.bind(
            self.get_prior_medians(), np.ones(()), observations.trials, observations.task
        )
        Y = np.asarray(observations.Y)
        if observations.trials is not None:
            is_used = observations.observed_mask & self.locate_trials(observations)
            validate_trials(observations, tasks, is_used)
        validate_responses(
            observations,
            tasks,
            cells.map_groups(
                lambda group, y: group.family.is_valid_response(y, group.parameters), Y
            ),
            lambda task: self.families[0 if self.is_shared else task].response_description,
        )


def _find_levels(responses: Array, description: str) -> tuple[float, ...]:
    """Return the distinct responses, and the whole numbers between them if that adds few."""
    levels = np.unique(responses[np.isfinite(responses)])
    limits.require_at_most(
        len(levels),
        limits.MAX_ORDINAL_LEVELS,
        f"{description} is ordinal, and its number of distinct values",
        "Merge adjacent categories, or use another likelihood.",
    )
    if len(levels) < 2:
        raise ValueError(
            f"{description} is ordinal, so it needs at least two categories, got {levels.tolist()}."
        )
    if np.ptp(levels) < 2 * len(levels) and not np.any(levels % 1):
        levels = np.arange(levels[0], levels[-1] + 1)
    return tuple(levels.astype(float).tolist())
