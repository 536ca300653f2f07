"""Reference covariances from their definitions, with n × n matrices, explicit dummies and explicit refits."""

from typing import NamedTuple

import numpy as np


class ReferenceRegression(NamedTuple):
    y: np.ndarray
    x: np.ndarray
    projected: np.ndarray
    w: np.ndarray

    @property
    def coefficient_operator(self):
        """The matrix that maps an outcome vector to coefficients."""
        root_weights = np.sqrt(self.w)
        return np.linalg.pinv(self.projected * root_weights[:, None], 1e-10) * root_weights

    @property
    def residuals(self):
        return self.y - self.x @ (self.coefficient_operator @ self.y)

    @property
    def df(self):
        return len(self.y) - np.linalg.matrix_rank(self.x)

    def compute_sandwich(self, pair_weights):
        """Return the sandwich covariance, given the n × n kernel weights `pair_weights`."""
        scores = self.coefficient_operator * self.residuals
        return scores @ pair_weights @ scores.T


def build_reference_regression(data, y, terms, effects=(), weights=None, instrument=None):
    """Build the design from `terms`, an intercept and the dummies; `instrument` instruments the last term."""
    w = np.ones(len(data)) if weights is None else data[weights].to_numpy().astype(float)
    blocks = [np.ones((len(data), 1))]
    for effect in effects:
        key, _, slope = effect.rstrip("]").partition("[")
        dummies = data[key].to_dummies().to_numpy().astype(float)
        blocks += [dummies, dummies * data[slope].to_numpy()[:, None]] if slope else [dummies]
    x = projected = np.column_stack([data.select(terms).to_numpy(), *blocks])
    if instrument:
        z = np.column_stack([data.select(*terms[:-1], instrument).to_numpy(), *blocks])
        projected = z @ (ReferenceRegression(x, z, z, w).coefficient_operator @ x)
    return ReferenceRegression(data[y].to_numpy(), x, projected, w)


def build_equality_matrix(values):
    values = np.asarray(values)
    return values[:, None] == values


def find_single_cluster_coefficients(x, clusters):
    """Return a mask of the coefficients that are not identified once some cluster is removed."""
    decompositions = [np.linalg.svd(np.linalg.qr(x[clusters != cluster], "r")) for cluster in np.unique(clusters)]
    return np.any(
        [(np.abs(vectors[(values > 1e-9).sum() :]) > 1e-7).any(0) for _, values, vectors in decompositions], axis=0
    )


def compute_cr2_errors_and_df(fit, clusters, contrasts):
    """Return the CR2 standard errors of `contrasts` and their Satterthwaite degrees of freedom."""
    influence = fit.coefficient_operator
    residuals = fit.residuals
    annihilator = np.eye(len(fit.y)) - fit.projected @ influence
    rows = contrasts @ influence[: contrasts.shape[1]]
    scores = []
    score_operators = []
    for in_cluster in np.unique(build_equality_matrix(clusters), axis=0):
        values, vectors = np.linalg.eigh(annihilator[in_cluster] @ annihilator[in_cluster].T)
        is_nonzero = values > 1e-10
        values = values[is_nonzero]
        vectors = vectors[:, is_nonzero]
        adjusted = rows[:, in_cluster] @ (vectors / np.sqrt(values)) @ vectors.T
        scores.append(adjusted @ residuals[in_cluster])
        score_operators.append(adjusted @ annihilator[in_cluster])
    products = np.einsum("gci,hci->cgh", score_operators, score_operators, optimize=True)
    return np.linalg.norm(scores, axis=0), np.einsum("cgg->c", products) ** 2 / (products**2).sum((1, 2))


def compute_cr3_errors(fit, clusters):
    """Return leave-one-cluster-out jackknife standard errors, with the first stage held fixed."""
    jackknife_fits = [
        fit._replace(w=fit.w * ~in_cluster) for in_cluster in np.unique(build_equality_matrix(clusters), axis=0)
    ]
    return np.linalg.norm([refit.coefficient_operator @ fit.residuals for refit in jackknife_fits], axis=0)


def compute_wild_bootstrap_p_value(fit, clusters, term, null, signs):
    """Return the restricted wild bootstrap p-value; `signs` has shape (clusters, draws), sorted by cluster key."""
    codes = np.unique(clusters, return_inverse=True)[1]
    influence = fit.coefficient_operator
    cluster_influence = (codes == np.arange(len(signs))[:, None]) * influence[term]

    def compute_t_statistics(outcomes):
        coefficients = influence @ outcomes
        return (coefficients[term] - null) / np.linalg.norm(
            cluster_influence @ (outcomes - fit.x @ coefficients), axis=0
        )

    restricted_model = fit._replace(x=np.delete(fit.x, term, 1), projected=np.delete(fit.projected, term, 1))
    restricted = restricted_model._replace(y=fit.y - null * fit.x[:, term]).residuals
    draws = compute_t_statistics((fit.y - restricted)[:, None] + restricted[:, None] * signs[codes])
    return np.mean(np.abs(draws) >= np.abs(compute_t_statistics(fit.y[:, None])) * (1 - 1e-10))


def compute_haversine_distances(lat, lon):
    """Return pairwise great-circle distances in km."""
    lat = np.radians(lat)
    lon = np.radians(lon)
    longitude_term = np.outer(np.cos(lat), np.cos(lat)) * np.sin((lon[:, None] - lon) / 2) ** 2
    return 2 * 6371 * np.arcsin(np.sqrt(np.sin((lat[:, None] - lat) / 2) ** 2 + longitude_term).clip(max=1))
