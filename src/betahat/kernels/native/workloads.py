"""The kernels that common fits call, in order, so that a first run can compile several at once.

An outdated entry only wastes time. The tests compare these lists with the calls of real fits.
"""

from betahat.kernels.native.definitions import Specialization

_BANDED = "betahat.fixed_effects.solver.banded"
_CONDENSED = "betahat.fixed_effects.solver.condensed"
_FACTOR = "betahat.fixed_effects.solver.laplacian_factor"
_OPERATOR = "betahat.fixed_effects.solver.schur_operator"
_STARS = "betahat.fixed_effects.solver.star_graphs"
_EFFECTS = "betahat.kernels.numba_backend.fixed_effects"
_EFFECT_TILES = "betahat.kernels.numba_backend.effect_tiles"
_JIT = "betahat.kernels.numba_backend.jit"
_SCAN = "betahat.kernels.numba_backend.scan"
_TILES = "betahat.kernels.numba_backend.tiles"

_ADDRESSES = Specialization(_JIT, "_replace_with_data_addresses", "uint64:1C")
_GRAM = Specialization(
    _TILES, "accumulate_gram", "uint64:1C float64:1C float64:1C float64:1C int64 float64:2C float64:2C float64:2C"
)
_FIRST_EFFECT_CALLS = [
    _ADDRESSES,
    Specialization(_SCAN, "truncate_integers", "int64:1C int32:1C"),
    Specialization(_EFFECTS, "_sum_by_group", "uint64:1C int64 float64:1C"),
    _GRAM,
    Specialization(_EFFECT_TILES, "accumulate_group_sums", "uint64:1C float64:1C int64 uint64:2C int64 uint64:1C"),
]
_SOLVER_CALLS = [
    Specialization(
        _OPERATOR,
        "_multiply_groups",
        "int64:1C int64 int64 float64:1C uint64:2C uint64:2C uint64:2C uint64:1C int64 bool",
    ),
    Specialization(
        _CONDENSED,
        "_condense_groups",
        "int64:1C uint64:1C uint64:1C int64 float64:1C int64:1C float64:1C uint32:1C "
        "float64:1C float64:1C float64:1C float64:1C",
    ),
    Specialization(_CONDENSED, "_multiply_border", "float64:2C int64 int64 float64:2C float64:2C"),
    Specialization(
        _CONDENSED, "_multiply_stars", "int64:1C uint32:1C float64:1C float64:1C int64 int64 float64:2C float64:2C"
    ),
    Specialization(_EFFECTS, "_update_direction", "float64:2C float64:2C float64:2C float64:1C"),
    Specialization(_EFFECTS, "_take_step", "float64:2C float64:2C float64:2C float64:2C float64:1C"),
]
_LAST_EFFECT_CALLS = [
    Specialization(_EFFECTS, "_compute_column_products", "float64:2C float64:2C float64:1C float64:1C"),
    Specialization(_EFFECTS, "_multiply_tables", "float64:2C float64:2C float64:2C"),
    Specialization(_EFFECT_TILES, "add_within_scores", "uint64:1C float64:1C int64 uint64:2C int64 uint64:1C"),
]

WORKLOADS = {
    "robust": [
        _ADDRESSES,
        Specialization(_SCAN, "estimate_means", "uint64:1C uint64:1C int64 float64:1C float64:1C"),
        Specialization(
            _SCAN,
            "scan_and_sum",
            "uint64:1C uint64:1C uint16:1C int64:1C float64:1C float64:1C uint32:1C float64:2C float64:2C float64:2C",
        ),
        _GRAM,
    ],
    "one effect": [*_FIRST_EFFECT_CALLS, *_LAST_EFFECT_CALLS],
    "several effects": [*_FIRST_EFFECT_CALLS, *_SOLVER_CALLS, *_LAST_EFFECT_CALLS],
    "weakly connected effects": [
        *_FIRST_EFFECT_CALLS,
        *_SOLVER_CALLS,
        Specialization(
            _STARS, "_sum_pair_weights", "int64:1C uint32:1C float64:1C float64:1C int64 int64:1C float64:1C"
        ),
        Specialization(
            _BANDED, "_search_breadth_first", "int64:1C uint32:1C int64:1C uint32:1C float64 bool:1C int32:1C int32:1C"
        ),
        Specialization(_BANDED, "_assemble_band", "int64:1C int32:1C float64:1C float64:2C"),
        Specialization(_BANDED, "_eliminate_band", "float64:2C float64:1C"),
        Specialization(_FACTOR, "_substitute", "int64:1C float64:1C uint64:1C int64"),
        *_LAST_EFFECT_CALLS,
    ],
}


def predict_specializations(current: Specialization) -> list[Specialization]:
    """Return the kernels that follow `current` in every workload that includes it."""
    remainders = [calls[calls.index(current) + 1 :] for calls in WORKLOADS.values() if current in calls]
    if not remainders:
        return []
    return [call for call in remainders[0] if all(call in remainder for remainder in remainders)]
