import math
import random
from functools import partial
from statistics import mean, median

import pytest

import autotune
from autotune.errors import Status
from autotune.model.analysis import ModelAnalysis
from autotune.search.factory import create_search, describe_search
from autotune.search.keep_fp32 import KeepFp32Search
from autotune.space.backend_knobs import TENSORRT
from autotune.space.expression import parse_expression
from autotune.space.knobs import ON_OFF, Knob
from autotune.space.model_knobs import KEEP_FP32, PRECISION
from autotune.space.model_knobs import KNOBS as MODEL
from autotune.space.nodes import parse_nodes
from autotune.space.outcome import Outcome
from autotune.space.routes import Route
from devtools.commands import ROOT
from devtools.fake_trtexec.cost_model import generate_cost_model, make_cost_model
from devtools.killing import GAINS
from devtools.simulation import create_space, run_search, select_winner, simulate_outcome

KNOBS = {
    k.name: k
    for k in (
        Knob("-a", ON_OFF, "on", ""),
        Knob("-b", tuple("012"), "1", ""),
        Knob("-f", (), "0", ""),
    )
}
SPACE = parse_expression("-a=[on|off] -f=7 -b=[0|1|2]", KNOBS)


def make_search(name, space=SPACE, **keywords):
    return create_search(name, space, **{"seed": 0, "max_builds": None} | keywords)


def list_tried_routes(name, scores, space=SPACE, wrong=()):
    def measure_route(route):
        label = "".join(value for knob, value in route.values.items() if knob != "-f")
        return Outcome(Status.WRONG_OUTPUTS if label in wrong else Status.OK, scores.get(label, 1))

    return " ".join(
        f"{r.values['-a']}{r.values['-b']}"
        for r in run_search(make_search(name, space), measure_route, 3)
    )


def find_fastest_route(rows):
    return min(rows, key=lambda route: rows[route].score)


def estimate_effects_by_settings(adaptive, winner):
    return {effect.settings: effect.change for effect in adaptive.estimate_effects(winner)}


def test_routes_come_in_trtexecs_order():
    gains = {"on2": 0.9, "off1": 0.8}
    assert list_tried_routes("full", {}) == "on0 on1 on2 off0 off1 off2"
    assert list_tried_routes("fast", {}) == "on1 on0 on2 off1"
    assert (
        list_tried_routes("fast", {}, parse_expression("-a=[on|off] -b=[0|2]", KNOBS))
        == "on1 on0 on2 off1"
    )
    assert list_tried_routes("mixed", gains) == "on1 on0 on2 off1 off0 off2"
    assert list_tried_routes("mixed-fast", gains) == "on1 on0 on2 off1 off2"


@pytest.mark.parametrize(
    ("scores", "wrong"),
    [
        ({"on2": 0.9, "off1": 0.8}, ["off1"]),
        ({"on2": 0.9, "off1": 0.998}, []),
        ({"on2": 0.9, "on0": 0.9}, []),
    ],
    ids=["a wrong route", "a gain within noise", "two values of one knob"],
)
def test_phase_two_needs_two_truly_positive_knobs(scores, wrong):
    assert list_tried_routes("mixed", scores, wrong=wrong) == "on1 on0 on2 off1"


@pytest.mark.parametrize(
    ("name", "total"), [("mixed", 11 + 2**10 - 11 + 1), ("mixed-fast", 12 + 120)]
)
def test_phase_two_is_capped(name, total):
    cost_model = make_cost_model({f"-{knob}=on": -0.1 for knob in "abcdefghijk"}, "abcdefghijk")
    rows = run_search(
        make_search(name, create_space(cost_model)),
        partial(simulate_outcome, cost_model, random.Random(0)),
    )
    assert len(rows) == total


def test_a_huge_space_is_listed_lazily():
    note, routes = describe_search("full", create_space(make_cost_model(knobs=range(200))))
    assert note.startswith(str(2**200))
    assert len(next(routes)) == 200
    assert (
        "at most 120 in phase two"
        in describe_search("mixed-fast", create_space(make_cost_model(knobs=range(200))))[0]
    )


@pytest.mark.parametrize("name", ["fast", "full", "mixed", "mixed-fast", "adaptive"])
def test_a_resumed_search_continues_as_if_never_stopped(name):
    cost_model = make_cost_model(
        {"-a=on": -0.1, "-c=on": -0.05, "-d=on": -0.2}, "abcde", crash_settings=["-b=on"]
    )
    rows = run_search(
        make_search(name, create_space(cost_model)),
        partial(simulate_outcome, cost_model, random.Random(0)),
    )
    for stop in range(len(rows) + 1):
        resumed = make_search(name, create_space(cost_model))
        for route in list(rows)[:stop]:
            resumed.tell(route, rows[route])
        assert list(run_search(resumed, rows.get)) == list(rows)[stop:]


def test_adaptive_finds_most_of_the_gain_within_its_budget():
    shares = []
    for seed in range(1, 5):
        cost_model, rng = generate_cost_model(seed), random.Random(seed)
        adaptive = make_search("adaptive", create_space(cost_model), max_builds=110)
        rows = run_search(adaptive, partial(simulate_outcome, cost_model, rng), 4)
        assert len(rows) <= 110
        shares.append(cost_model.compute_gain_share(select_winner(cost_model, adaptive, rows, rng)))
    assert mean(shares) > 0.85


def test_adaptive_delivers_a_minimal_route_and_its_effects():
    cost_model, rng = (
        make_cost_model({"-3=on": -0.2, "-9=on": -0.1, "-5=on": 0.3}, range(30)),
        random.Random(0),
    )
    adaptive = make_search("adaptive", create_space(cost_model))
    rows = run_search(adaptive, partial(simulate_outcome, cost_model, rng))
    assert select_winner(cost_model, adaptive, rows, rng) == {"-3=on", "-9=on"}
    effects = estimate_effects_by_settings(adaptive, find_fastest_route(rows))
    assert effects == pytest.approx({("-3=on",): -0.2, ("-9=on",): -0.1}, abs=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_adaptive_is_not_misled_by_effects_that_cancel(seed):
    cost_model, rng = make_cost_model(GAINS, "abcde", crash_settings=["-e=on"]), random.Random(seed)
    adaptive = make_search("adaptive", create_space(cost_model), seed=seed)
    rows = run_search(adaptive, partial(simulate_outcome, cost_model, rng), 2)
    assert select_winner(cost_model, adaptive, rows, rng) == {"-a=on", "-b=on"}


def test_adaptive_reports_a_gain_that_another_setting_cancels():
    # Without noise in builds, the simulation would call routes of equal speed the same engine.
    cost_model = make_cost_model({"-a=on": -0.2, "-b=on": -0.1, "-c=on": 0.1}, build_noise=1e-6)
    for seed in range(60):
        adaptive = make_search("adaptive", create_space(cost_model), seed=seed)
        rows = run_search(adaptive, partial(simulate_outcome, cost_model, random.Random(seed)), 2)
        effects = estimate_effects_by_settings(adaptive, find_fastest_route(rows))
        assert [effects.get((name,)) for name in ("-a=on", "-b=on")] == pytest.approx(
            [-0.2, -0.1], abs=0.01
        )


def test_adaptive_reports_such_a_gain_among_many_settings_that_do_not_change_the_engine():
    """Two timing spikes, at "ab" and "ac", explain these rows too, so a fit may draw them."""
    gains, inert_knobs = {"a": -0.2, "b": -0.1, "c": 0.1}, "defghijklm"
    space, successes = create_space(make_cost_model(knobs=[*gains, *inert_knobs])), []
    for seed in range(40):
        adaptive = make_search("adaptive", space, seed=seed)
        for knobs in ("", "abdefg", "ahij", "abcklm", "ac", "abc", "a", "ab"):
            route = Route.from_values({f"-{knob}": "on" for knob in knobs})
            engine = knobs.rstrip(inert_knobs)
            score = math.exp(sum(map(gains.get, engine)))
            adaptive.tell(route, Outcome(Status.OK, score, engine=engine))
        successes.append(
            estimate_effects_by_settings(adaptive, route).get(("-b=on",))
            == pytest.approx(-0.1, abs=0.01)
        )
    assert mean(successes) >= 0.8


def test_the_effect_of_fp16_is_measured_against_the_only_fp32_row():
    """One timing spike, at the default, explains these rows as well as two precisions do."""
    knobs = KNOBS | {PRECISION.name: PRECISION}
    space = parse_expression("-model:precision=[source|fp16|bf16] -a=[on|off] -b=[0|1|2]", knobs)
    for seed in range(20):
        adaptive = make_search("adaptive", space, seed=seed)
        for route in describe_search("full", space)[1]:
            precision, a, b = (route.values[name] for name in (PRECISION.name, "-a", "-b"))
            if precision == "fp16" or (a, b) == ("on", "1"):
                score = (1 if precision == "source" else 0.8) * (1 if a == "on" else 0.9)
                adaptive.tell(route, Outcome(Status.OK, score))
        effects = estimate_effects_by_settings(
            adaptive, Route.from_values({PRECISION.name: "fp16", "-a": "off"})
        )
        assert effects[("-model:precision=fp16",)] == pytest.approx(math.log(0.8), abs=0.02)


@pytest.mark.parametrize("keep_fp32_setting", ["", f"{KEEP_FP32.name}=3"])
@pytest.mark.parametrize("value", "02")
def test_of_two_equally_fast_values_the_effects_name_the_winners(value, keep_fp32_setting):
    space = parse_expression(
        f"-a=[on|off] -b=[0|1|2] {keep_fp32_setting}", KNOBS | {KEEP_FP32.name: KEEP_FP32}
    )
    adaptive = KeepFp32Search(
        make_search("adaptive", space), space, ModelAnalysis((), (), ((3, "Add"),))
    )
    rows = {
        route: Outcome(Status.OK, 1 if route.values["-b"] == "1" else 0.8)
        for route in describe_search("full", space)[1]
    }
    for route, result in rows.items():
        adaptive.tell(route, result)
    winner = next(route for route in rows if route.values["-b"] == value)
    expected = {(f"-b={value}",): math.log(0.8)}
    assert estimate_effects_by_settings(adaptive, winner) == pytest.approx(expected, abs=0.01)


def test_adaptive_separates_equal_gains_nine_times_in_ten():
    """This is the hardest case: many sets of pair effects explain the first rows as well."""
    gains, successes = dict.fromkeys(("-2=on", "-5=on", "-7=on"), -0.1), []
    for seed in range(100):
        cost_model, rng = make_cost_model(gains, range(12), build_noise=0.002), random.Random(seed)
        adaptive = make_search("adaptive", create_space(cost_model), seed=seed)
        rows = run_search(adaptive, partial(simulate_outcome, cost_model, rng))
        successes.append(select_winner(cost_model, adaptive, rows, rng) >= gains.keys())
    assert mean(successes) >= 0.9


def test_adaptive_on_a_recorded_sweep_comes_near_full_with_a_quarter_of_its_builds():
    recorded = autotune.load(ROOT / "cache/resnet50-full.json")
    knobs = {knob.name: knob for knob in (*MODEL, *TENSORRT)}
    space = parse_expression(recorded.cache.header["tuning_expr"], knobs)
    outcomes = {space.get_key(row.route): row.outcome for row in recorded.rows}
    best = min(row.score for row in recorded.rows if row.passed)
    for seed in range(5):
        rows = run_search(
            make_search("adaptive", space, seed=seed), lambda r: outcomes[space.get_key(r)]
        )
        assert len(rows) <= len(outcomes) / 4
        assert min(o.score for o in rows.values() if o.status is Status.OK) <= 1.02 * best


def test_adaptive_selects_the_precision_first():
    space = parse_expression(
        "-a=[on|off] -model:precision=[source|fp16|bf16]", KNOBS | {PRECISION.name: PRECISION}
    )
    scores = {"source": 1, "fp16": 0.6, "bf16": 0.5}
    rows = run_search(
        make_search("adaptive", space),
        lambda r: Outcome(Status.OK, scores[r.values[PRECISION.name]]),
    )
    assert [route.values[PRECISION.name] for route in rows] == ["source", "fp16", "bf16", "bf16"]


@pytest.mark.parametrize("workers", [4, 16])
@pytest.mark.parametrize("sensitive_nodes", [{17}, {40, 41, 42}, {5, 90}])
def test_the_node_search_keeps_few_nodes_beyond_the_sensitive_ones(sensitive_nodes, workers):
    space = parse_expression(
        "-model:precision=[source|fp16]", {k.name: k for k in (PRECISION, KEEP_FP32)}
    )
    analysis = ModelAnalysis((), (), tuple((index, "Add") for index in range(100)))

    def measure_route(route):
        fp32_nodes = parse_nodes(route.values.get(KEEP_FP32.name, "none"))
        if route.values[PRECISION.name] == "source":
            return Outcome(Status.OK, 2, excess=0.01)
        excess = math.hypot(0.1, 3 * len(sensitive_nodes - fp32_nodes))
        return Outcome(
            Status.OK if excess < 1 else Status.WRONG_OUTPUTS,
            1 + len(fp32_nodes) / 100,
            excess=excess,
        )

    rows = run_search(
        KeepFp32Search(make_search("full", space), space, analysis, workers), measure_route, workers
    )
    best = min(
        (route for route in rows if rows[route].status is Status.OK), key=lambda r: rows[r].score
    )
    assert sensitive_nodes <= parse_nodes(best.values[KEEP_FP32.name])
    assert rows[best].score <= 1.15
    assert len(rows) <= 45


def run_near_miss_sweep(seed, passing_share):
    """FP16 halves the time, and just fails. With other settings it passes by chance."""
    knobs = {f"-{name}": Knob(f"-{name}", ON_OFF, "off", "") for name in "abcdefghijkl"}
    arguments = " ".join(f"{name}=[off|on]" for name in knobs)
    knobs |= {knob.name: knob for knob in (PRECISION, KEEP_FP32)}
    space = parse_expression(f"-model:precision=[source|fp16] {arguments}", knobs)
    analysis = ModelAnalysis((), (), tuple((index, "Add") for index in range(100)))

    def measure_route(route):
        values = route.values
        fp32_nodes = parse_nodes(values.get(KEEP_FP32.name, "none"))
        changed = "".join(name for name in knobs if values.get(name) == "on")
        score = math.prod(0.9 for name in ("-a", "-b", "-c") if name in changed)
        if values.get(PRECISION.name) != "fp16":
            return Outcome(Status.OK, 2 * score, excess=0.01)
        passes_by_chance = changed and random.Random(f"{seed}{changed}").random() < passing_share
        excess = 0.7 if passes_by_chance or 17 in fp32_nodes else 1.1
        status = Status.OK if excess < 1 else Status.WRONG_OUTPUTS
        return Outcome(status, score * (1 + len(fp32_nodes) / 100), excess=excess)

    node_search = KeepFp32Search(make_search("adaptive", space, seed=seed), space, analysis, 16)
    rows = run_search(node_search, measure_route, 16)
    return rows, min(row.score for row in rows.values() if row.status is Status.OK)


def test_a_near_miss_needs_no_node_search_where_other_routes_pass():
    sweeps = [run_near_miss_sweep(seed, 0.7) for seed in range(6)]
    assert not any(KEEP_FP32.name in route.values for rows, _ in sweeps for route in rows)
    # The best route itself may fail by chance.
    assert median(best for _, best in sweeps) == pytest.approx(0.9**3)
    assert max(best for _, best in sweeps) < 0.9


def test_a_near_miss_gets_its_node_search_where_no_route_passes():
    assert run_near_miss_sweep(0, 0)[1] < 0.8


def run_node_search(analysis, measure_fp32_nodes):
    """Returns the FP32 nodes of each route tried, and those of the fastest passing route."""
    knobs = {knob.name: knob for knob in (PRECISION, KEEP_FP32)}
    space = parse_expression("-model:precision=[source|fp16]", knobs)

    def measure_route(route):
        if route.values[PRECISION.name] == "source":
            return Outcome(Status.OK, 100, excess=0.01)
        score, excess = measure_fp32_nodes(parse_nodes(route.values.get(KEEP_FP32.name, "none")))
        return Outcome(Status.OK if excess < 1 else Status.WRONG_OUTPUTS, score, excess=excess)

    rows = run_search(
        KeepFp32Search(make_search("full", space), space, analysis, 8), measure_route, 8
    )
    fp32_nodes = {route: parse_nodes(route.values.get(KEEP_FP32.name, "none")) for route in rows}
    passed = {route: row for route, row in rows.items() if row.status is Status.OK}
    return list(fp32_nodes.values()), fp32_nodes[find_fastest_route(passed)]


@pytest.mark.parametrize("costly", [range(8), range(88, 96)])
def test_the_node_search_converts_the_costly_nodes_and_keeps_the_cheap_ones(costly):
    """Either end of the model may be FP16, but not both. The costly end has the larger error."""
    cheap = set(range(88, 96) if 0 in costly else range(8))

    def measure_fp32_nodes(fp32_nodes):
        errors = (0.75 * (not fp32_nodes >= set(costly)), 0.7 * (not fp32_nodes >= cheap))
        return 1 + len(fp32_nodes & set(costly)) / 4 + len(fp32_nodes) / 1000, math.hypot(*errors)

    analysis = ModelAnalysis((), (), tuple((index, "Add") for index in range(96)))
    _, fp32_nodes = run_node_search(analysis, measure_fp32_nodes)
    assert fp32_nodes >= cheap and fp32_nodes.isdisjoint(costly)


def test_the_node_search_splits_a_fused_attention_only_to_gain_time():
    operators = ["Add", "MatMul", "Mul", "Softmax", "MatMul", "Add", "Gemm"] * 9
    groups = tuple(tuple(range(start + 1, start + 5)) for start in range(0, 63, 7))

    def count_splits(fp32_nodes):
        return sum(0 < len(fp32_nodes.intersection(group)) < 4 for group in groups)

    def measure_fp32_nodes(fp32_nodes):
        return 1 + len(fp32_nodes) / 100 + count_splits(
            fp32_nodes
        ) / 4, 0.1 if 31 in fp32_nodes else 3

    tried_node_sets, fp32_nodes = run_node_search(
        ModelAnalysis((), (), tuple(enumerate(operators)), groups), measure_fp32_nodes
    )
    assert fp32_nodes == {29, 30, 31, 32}
    assert sum(map(bool, map(count_splits, tried_node_sets))) == 2
