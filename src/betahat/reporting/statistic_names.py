"""The display labels of the statistics in `glance`."""

STATISTIC_LABELS = {
    "nobs": "N",
    "nobs_left": "N left of the cutoff",
    "nobs_right": "N right of the cutoff",
    "bandwidth": "Bandwidth",
    "periods": "Periods",
    "r_squared": "R²",
    "adj_r_squared": "Adjusted R²",
    "within_r_squared": "Within R²",
    "pseudo_r_squared": "Pseudo R²",
    "outcome_mean": "Outcome mean",
    "sigma": "Residual SD",
    "f_statistic": "F",
    "df_model": "Model df",
    "df_residual": "Residual df",
    "ss_total": "Total sum of squares",
    "ss_explained": "Explained sum of squares",
    "ss_residual": "Residual sum of squares",
    "log_likelihood": "Log-likelihood",
    "null_log_likelihood": "Null log-likelihood",
    "deviance": "Deviance",
    "null_deviance": "Null deviance",
    "wald_statistic": "Wald χ²",
    "aic": "AIC",
    "bic": "BIC",
    "first_stage_f": "First-stage F",
    "effective_f": "Effective F",
    "cragg_donald_f": "Cragg-Donald F",
    "kleibergen_paap_f": "Kleibergen-Paap F",
    "wu_hausman": "Wu-Hausman",
    "sargan": "Sargan",
    "hansen_j": "Hansen J",
    "pretrend": "Pre-trend",
    "pretrend_f": "Pre-trend F",
    "theta_min": "Smallest theta",
    "theta_max": "Largest theta",
    "sigma_u": "Unit effect SD",
    "sigma_e": "Idiosyncratic SD",
    "cross_sectional_r_squared": "Cross-sectional R²",
    "mean_abs_alpha": "Mean |alpha|",
    "grs": "GRS",
    "grs_statistic": "GRS F",
    "bmp": "BMP",
    "bmp_statistic": "BMP t",
}
P_VALUE_SUFFIX = "_p_value"


def format_statistic_label(name: str) -> str:
    if name.endswith(P_VALUE_SUFFIX):
        test_label = format_statistic_label(name.removesuffix(P_VALUE_SUFFIX))
        return f"{test_label.removesuffix(' F')} p-value"
    return STATISTIC_LABELS.get(name) or name.replace("_", " ").capitalize()
