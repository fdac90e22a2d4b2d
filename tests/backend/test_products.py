"""Dense products: right against float64, and the same bits whatever surrounds a row."""

import numpy as np
import pytest

from harness import DTYPES, assert_right, assert_same_bits, random_rows, reference

# "tall" and "deep" need several slices for each pass, and "deep" also fewer rows in one.
SHAPES = {
    "one": (1, 1),
    "odd": (33, 17),
    "even": (256, 512),
    "ragged": (1001, 333),
    "tall": (70001, 24),
    "deep": (130, 9001),
}
SHORT_HEIGHTS = (1, 2, 3, 5, 8, 9, 16, 17, 33, 64, 65, 129, 300)
CANONICAL_NAN = {2: 0x7FFF, 4: 0x7FFFFFFF}
both_dtypes = pytest.mark.parametrize("dtype", ["f16", "bf16"])
all_dtypes = pytest.mark.parametrize("dtype", list(DTYPES))


@pytest.fixture(scope="module")
def weights():
    return {f"{name}_{t}": random_rows(*shape, t) for name, shape in SHAPES.items() for t in DTYPES}


@pytest.fixture(scope="module")
def daemon(start_shared_daemon, weights):
    identities = {f"identity_{t}": np.eye(8).astype(DTYPES[t]) for t in ("f16", "bf16")}
    return start_shared_daemon({**weights, **identities}, options={"cpu.threads": 2})


def assert_canonical_nans(c):
    nans = c.view(f"u{c.itemsize}")[np.isnan(c.astype(np.float32))]
    assert nans.size > 0
    assert set(nans.tolist()) == {CANONICAL_NAN[c.itemsize]}


@all_dtypes
@pytest.mark.parametrize("shape", SHAPES)
def test_every_height_is_right_and_has_the_same_bits(daemon, weights, shape, dtype):
    name = f"{shape}_{dtype}"
    b = weights[name]
    heights = {"tall": (1, 9, 17), "deep": (1, 9, 70)}.get(shape, (*SHORT_HEIGHTS, 1100))
    a = random_rows(heights[-1], b.shape[1], dtype, seed=1)
    with daemon.connect() as wire:
        exact = wire.gemm(a, matrix=name, out_dtype="f32")
        assert_right(exact, reference(a, b))
        rounded = exact.astype(b.dtype)
        for m in heights:
            assert_same_bits(wire.gemm(a[-m:], matrix=name), rounded[-m:])
            assert_same_bits(wire.gemm(a[:m], matrix=name, out_dtype="f32"), exact[:m])


@both_dtypes
@pytest.mark.parametrize("m", [1, 7, 200])
def test_f32_rows_give_the_bits_of_their_rounded_form(daemon, dtype, m):
    a = random_rows(m, 333, "f32")
    name = f"ragged_{dtype}"
    rounded = daemon.gemm(a.astype(DTYPES[dtype]), matrix=name, out_dtype="f32")
    assert_same_bits(daemon.gemm(a, matrix=name), rounded)


@pytest.mark.parametrize(
    ("dtype", "step", "largest"), [("f16", 2.0**-10, 65519.0), ("bf16", 2.0**-7, 3.39e38)]
)
def test_f32_rows_round_to_nearest_even(daemon, dtype, step, largest):
    ties = [1 + step / 2, 1 + 3 * step / 2, -1 - step / 2, 1 + step / 2 + 2.0**-23]
    a = np.array([[*ties, largest, -largest, 2.0**-24, 3 * 2.0**-25]], np.float32)
    c = daemon.gemm(a, matrix=f"identity_{dtype}", out_dtype="f32")
    assert_same_bits(c, a.astype(DTYPES[dtype]).astype(np.float32))


@pytest.mark.parametrize("m", [1, 200])
def test_a_result_too_large_for_f16_is_infinite_there_and_finite_in_f32(daemon, m):
    a = np.full((m, 512), 60000, np.float16)
    exact = daemon.gemm(a, matrix="even_f16", out_dtype="f32")
    assert np.isfinite(exact).all()
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float16)
    assert np.isinf(rounded).any()
    assert_same_bits(daemon.gemm(a, matrix="even_f16"), rounded)


@all_dtypes
@pytest.mark.parametrize("shape", ["odd", "even", "ragged"])
@pytest.mark.parametrize("m", [4, 40, 300])
def test_nan_and_infinity_stay_in_their_own_rows(daemon, weights, dtype, shape, m):
    name = f"{shape}_{dtype}"
    b = weights[name]
    good = random_rows(m, b.shape[1], dtype)
    mixed = good.copy()
    mixed[0::4] = -np.nan
    mixed[2::4, 0] = np.inf
    for fields, a in (({}, mixed), ({"out_dtype": "f32"}, mixed.astype(np.float32))):
        expected = daemon.gemm(good, matrix=name, **fields)
        c = daemon.gemm(a, matrix=name, **fields)
        assert_same_bits(c[1::2], expected[1::2])
        assert np.isnan(c[0::4].astype(np.float32)).all()
        assert_canonical_nans(c)
        assert (c[2::4].astype(np.float32) == np.inf * b[:, 0].astype(np.float32)).all()


@all_dtypes
def test_nan_left_by_one_matrix_does_not_reach_the_padding_of_another(daemon, dtype):
    for m in (1, 8, 70, 300):
        a = random_rows(m, 17, dtype)
        expected = daemon.gemm(a, matrix=f"odd_{dtype}")
        for _ in range(3):
            daemon.gemm(np.full((m, 512), np.nan, DTYPES[dtype]), matrix=f"even_{dtype}")
        assert_same_bits(daemon.gemm(a, matrix=f"odd_{dtype}"), expected)


def test_no_rows_give_no_rows(daemon):
    assert daemon.gemm(np.empty((0, 17), np.float16), matrix="odd_f16").shape == (0, 33)


def test_a_row_keeps_its_bits_amid_mixed_traffic(daemon, weights):
    names = ["odd_f16", "even_f16", "even_bf16", "ragged_f16", "ragged_f32"]
    rows = {name: random_rows(300, weights[name].shape[1], "f32") for name in names}
    exact = {name: daemon.gemm(rows[name], matrix=name, out_dtype="f32") for name in names}
    random = np.random.default_rng(0)
    wires = [daemon.connect() for _ in range(8)]
    sent = []
    for turn in range(200):
        name, m = str(random.choice(names)), int(random.choice((1, 1, 1, 1, *SHORT_HEIGHTS)))
        first = random.integers(301 - m)
        a, expected, fields = rows[name][first : first + m], exact[name][first : first + m], {}
        if random.integers(2):
            a = a.astype(weights[name].dtype)
        if random.integers(2):
            fields["out_dtype"] = "f32"
        else:
            expected = expected.astype(a.dtype)
        wires[turn % 8].send_gemm(a, matrix=name, **fields)
        sent.append(expected)
    for turn, expected in enumerate(sent):
        assert_same_bits(wires[turn % 8].receive().array, expected)


def assert_same_results(daemon, other, weights, names):
    assert other.call("info")["arithmetic"] == daemon.call("info")["arithmetic"]
    for name in names:
        for m in (1, 70):
            a = random_rows(m, weights[name].shape[1], "f32")
            fields = {"matrix": name, "out_dtype": "f32"}
            assert_same_bits(other.gemm(a, **fields), daemon.gemm(a, **fields))


def test_a_new_daemon_with_other_options_gives_the_same_bits(daemon, start_daemon, weights):
    names = ["even_f16", "ragged_bf16"]
    options = {"batch.max_rows": 7, "spin_us": 0, "cpu.threads": 3}
    other = start_daemon({name: weights[name] for name in names}, options=options)
    assert_same_results(daemon, other, weights, names)


@pytest.mark.cpu_only
def test_the_portable_path_can_be_forced_and_gives_the_same_bits(daemon, start_daemon, weights):
    names = ["odd_bf16", "even_f16", "ragged_f32"]
    other = start_daemon({name: weights[name] for name in names}, options={"cpu.isa": "portable"})
    assert "portable" in other.call("info")["device"]
    assert_same_results(daemon, other, weights, names)
