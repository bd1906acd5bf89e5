import logging.handlers
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.passes.infra.pass_base import PassResult

import exportslim
from exportslim.runtime import LoadedMethod
from tests.kit import Model, export, randn, shapes
from tests.lowering.running import assert_runs_like, lower_and_check, stock_partitioner

pytest.importorskip("executorch")


def test_methods_are_optimized_and_options_reach_executorch():
    model, x, seen = Model(lambda m, x: m.fc(x)[-1:], fc=nn.Linear(4, 6)), randn(5, 4), []

    def look(module):
        seen.append(shapes(module, "linear"))
        return PassResult(module, False)

    program = export(model, x)
    before = str(program)
    lowered = exportslim.lower(
        {"first": program, "second": program},
        partitioner={"first": [stock_partitioner()]},
        transform_passes={"first": [look]},
        constant_methods={"width": 6},
    )
    assert seen == [[(1, 6)]]
    assert {call.method for call in lowered.report.lowering.undelegated} == {"second"}
    assert LoadedMethod(lowered.buffer, "width")() == [6]
    for method in ("first", "second"):
        assert_runs_like(model, lowered.buffer, [(x,)], method)
    assert str(program) == before


def decoder():
    """A model for which every stage has work: a cache, attention, a branch, and a call with no delegate."""

    def step(m, x, positions):
        m.cache[:, :, positions] = q = m.fc(x)
        mixed = F.scaled_dot_product_attention(q, m.cache, m.cache, torch.arange(128) <= positions[:, None])
        return torch.cond(mixed.sum() > 0, lambda y: y.cumsum(-1), lambda y: m.fc(y), (mixed,))

    model = Model(step, fc=nn.Linear(16, 16), cache=torch.zeros(1, 1, 128, 16))
    return model, [(randn(1, 1, 1, 16), torch.tensor([n])) for n in range(3)]


ROUTES = {
    "own delegate": dict,
    "own delegate after passes": lambda: {"transform_passes": [lambda module: None]},
    "partitioner": lambda: {"partitioner": stock_partitioner()},
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_stage_ensures_what_it_states(route):
    from exportslim.lowering import pipeline
    from exportslim.lowering.request import make_request

    model, calls = decoder()
    request = make_request(export(model, *calls[0]), "xnnpack", **ROUTES[route]())
    job = pipeline.start(request)
    for stage in pipeline.run(job, pipeline.stages_for(request)):
        assert [holds.__name__ for holds in stage.ensures if not holds(job)] == [], stage.name
    assert_runs_like(model, bytes(job.pte), calls)


def test_what_the_stages_ensure_is_false_before_them():
    from exportslim.lowering import pipeline
    from exportslim.lowering.request import make_request

    model, calls = decoder()
    request = make_request(export(model, *calls[0]), "xnnpack")
    job, stages, was_false = pipeline.start(request), pipeline.stages_for(request), set()
    names = [stage.name for stage in stages]
    invariants = {holds for stage in stages[: names.index("serialize")] for holds in stage.ensures}
    for _ in pipeline.run(job, stages[: names.index("view_state")]):
        was_false |= {holds.__name__ for holds in invariants if not holds(job)}
    assert {holds.__name__ for holds in invariants} - was_false == {"state_is_in_buffers"}


def test_every_stage_is_dumped_logged_and_reported_with_its_time(tmp_path):
    from exportslim.lowering.pipeline import OWN_DELEGATE

    logger, handler = logging.getLogger("exportslim"), logging.handlers.BufferingHandler(1000)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        lowered = exportslim.lower(export(nn.Linear(4, 4), randn(2, 4)), dump_dir=tmp_path)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    names = [stage.name for stage in OWN_DELEGATE]
    headings = [file.read_text().partition("\n")[0] for file in sorted(tmp_path.glob("*_stage_*"))]
    for lines in (headings, [record.getMessage() for record in handler.buffer]):
        assert re.findall(r"stage (\w+) took [\d.]+ ms", "\n".join(lines)) == names
    assert list(lowered.report.lowering.stage_seconds) == names


def test_the_file_is_right_without_the_optional_stages_and_the_others_cannot_be_disabled():
    from exportslim.lowering.pipeline import OPTIONAL_STAGES

    model, calls = decoder()
    facts = lower_and_check(model, calls, disable=OPTIONAL_STAGES).report.lowering
    assert facts.stage_seconds.keys().isdisjoint(OPTIONAL_STAGES) and "aten::index_put_" not in facts.kernels
    with pytest.raises(exportslim.InputError, match=r"no pass 'emit'.*bound_attention"):
        exportslim.lower(export(model, *calls[0]), disable=["emit"])


@pytest.mark.parametrize("route", ["own delegate", "partitioner"])
def test_an_etrecord_does_not_change_the_file(route):
    model, calls = decoder()
    program = export(model, *calls[0])
    plain, recorded = (
        exportslim.lower(program, generate_etrecord=x, **ROUTES[route]()) for x in (False, True)
    )
    assert plain.buffer == recorded.buffer


def test_threads_that_lower_one_program_get_one_file():
    program = export(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval(), randn(1, 4, 16))
    with ThreadPoolExecutor(3) as pool:
        assert len({lowered.buffer for lowered in pool.map(exportslim.lower, [program] * 3)}) == 1
