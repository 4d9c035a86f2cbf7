"""The thresholds of model selection."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SelectionConfig:
    """docs/defaults.md describes the rules that use these values."""

    # Candidate structures
    max_learned_features: int = 500  # with more shrunk features, the default Ω is fixed
    max_full_coefficients: int = 300  # d·D up to which R is full without a Kronecker structure
    max_full_tasks: int = 2000  # d up to which R is full if N ≥ d
    max_full_tasks_with_few_rows: int = 300  # the same for any N
    max_tied_tasks: int = 200  # d up to which R = σ²Σ is a candidate
    max_separate_full_tasks: int = 10  # d up to which separate full Σ and R are a candidate
    max_kronecker_rank: int = 12  # the initial rank with a Kronecker structure
    max_rank: int = 3  # the initial rank otherwise
    min_mean_feature_tasks: int = 8
    max_mean_feature_components: int = 3
    # The variance that a component needs, over the largest that sampling noise alone would give.
    min_mean_feature_noise_ratio: float = 0.7
    min_mean_feature_rows: int = 2  # per task, on average
    min_correlated_intercept_tasks: int = 3  # d from which the model has γ
    max_correlated_intercept_features: int = 100  # D up to which it does

    # Row factors
    max_residual_rank: int = 12
    min_rows_per_factor: int = 5
    max_factor_cells: float = 2e7  # Nd up to which the rank is selected
    max_factor_cost: float = 1e9  # NdP² up to which it is for Gaussian outputs with missing cells
    max_factor_elements: float = 1e7  # of the means and covariances of all rows' factors
    residual_eigenvalue_score: float = 1.0  # the 95% quantile of the Tracy–Widom law
    first_candidate_ratio: float = 1.5  # the factors that are tried first, per significant one
    # The E[u]² / Var(u) that the factor of a significant eigenvalue needs, in units of √(d/N).
    min_factor_ratio: float = 0.5
    factor_variance_floor: float = 0.5  # what its prior adds to τ, over the least detectable τ

    # The prior that pools the outputs' dispersions: a geometric grid of SDs of their logs
    min_pooled_outputs: int = 5
    pooled_log_sd_grid: tuple[float, float, int] = (0.4, 4.0, 16)
    min_pooled_precision: float = 0.1  # of an output's likelihood of that log

    # The units of the data
    max_task_variance_ratio: float = 100.0  # to the median over tasks, at which a task is clipped
    max_absolute_deviations: float = 50.0  # from the median, at which a row is clipped
    max_quantile_rows: int = 20_000  # that these medians are computed from
    min_within_dof: float = 10.0  # from which the variation within tasks identifies a slope
    max_total_to_within_variance: float = 4.0  # of a column that has such variation
    min_residual_unit_dof: float = 4.0  # from which an output's unit is its residual SD
    explained_unit_fraction: float = 0.03  # of the explained variance, which that unit includes
    # By how much a feature's variance has to exceed that bound for a second, per-task start.
    min_second_start_ratio: float = 4.0

    # The hyperpriors. The mode is that of the log, as a multiple of the initial variance.
    hyperprior_mode: float = 4.0
    # That of κ₂ itself. It is relative to Σ, which is small if the factors explain most of W.
    latent_hyperprior_mode: float = 16.0
    grouped_latent_hyperprior_mode: float = 2.0
    # a and b of a beta prime: a half-Cauchy SD among outputs, and lighter tails among groups.
    hyperprior_shape: tuple[float, float] = (0.5, 0.5)
    grouped_hyperprior_shape: tuple[float, float] = (0.75, 1.5)
    population_variance: float = 10.0  # the mode of the variance that m adds to y, over Var(y)
    population_hyperprior_shape: tuple[float, float] = (5.0, 1.0)  # a and b of its beta prime
    # a and b of the prior of Ω among groups up to `prior_strength`. They grow with the strength.
    feature_prior_shape: tuple[float, float] = (2.0, 0.5)
    intercept_slope_scale: float = 2.0  # of the prior of γ, in units of each feature, times √D

    # Initial values
    signal_fraction: float = 0.25  # of Var(y), for the deviations and for m
    residual_fraction: float = 0.5  # of Var(y)
    covariate_fraction: float = 0.25  # the variance of each row of B, over that of m
    pooled_intercept_scale: float = 0.5  # in SDs of y
    intercept_covariate_variance: float = 0.1  # in units of Var(y)
    prior_strength: float = 8.0  # the dof of each variance under a default prior

    # The search
    tolerance: float = 0.005  # of EM in each stage
    max_iterations: int = 60  # of EM in each stage
    # After two stages, a candidate is dropped if its ELBO trails by more than a + b·d.
    elbo_margin: float = 20.0
    elbo_margin_per_task: float = 2.0
    min_effective_dof: float = 0.5  # that m or a latent factor needs in order to be kept
    # A component of the mean features needs this deviance, the 95% quantile of χ²₁, or else this
    # ratio of its variances between and within tasks.
    min_mean_feature_deviance: float = 3.84
    min_mean_feature_separation: float = 1.0
    # From this many shrunk features on, the variance of its effects is determined well enough for
    # `min_effective_dof` to suffice.
    min_features_for_weak_components: int = 8
    fixed_covariance_dof_per_task: float = 10.0  # Ω is fixed if its dof exceed this times d

    # The stepwise search under a horseshoe or GIG prior
    max_selected_fraction: float = 0.5  # the number of selected features per row
    max_selection_passes: int = 12
    unchanged_selection_passes: int = 2  # in a row, after which it stops
    selection_lookahead: int = 10  # the features that it tries past its best selection
    selection_tail_weight: float = 2.0  # of the horseshoe's tail in the prior of ω, in features
    selection_noise_dof: float = 4.0  # of the prior of each residual variance
    selection_deviation_share: float = 0.25  # the initial variance of a deviation, over that of m

    # Lower bounds on a residual variance, as a fraction of Var(y). With at most
    # `few_rows_per_coefficient` rows per coefficient, an exact fit is weak evidence.
    min_residual_fraction: float = 1e-10
    min_residual_fraction_with_few_rows: float = 1e-5
    few_rows_per_coefficient: int = 3
    max_jitter_fraction: float = 0.1  # of a residual variance, above which R's scale is fixed

    # The estimate of a default prior's strength: a geometric grid with a log-normal hyperprior
    # around `prior_strength`.
    strength_grid: tuple[float, float, int] = (3, 3000, 16)
    strength_log_sd: float = 2.5

    # The leave-one-out calibration of the signal variance: a grid of log multipliers with a normal
    # hyperprior around 0.
    loo_min_features: int = 20
    loo_max_rows_per_feature: int = 2
    loo_max_cost: float = 1e8  # N (D + d) d
    loo_log_multiplier_grid: tuple[float, float, int] = (-3, 3, 13)
    loo_log_multiplier_sd: float = 1.5
    loo_deviance_margin: float = 4.0  # between the models with and without the optional effects


CONFIG = SelectionConfig()
