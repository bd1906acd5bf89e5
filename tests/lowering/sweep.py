"""Lower the samples of PyTorch's own operator database, and judge each file against eager on the runtime.

    python -m tests.lowering.sweep ['linalg.*' ...] [--dtype float16] [--samples 6] [--target portable]

It needs ``expecttest``, which the database imports. An operator's samples share one program, and are tried
one by one only if that fails. It exits with 1 if a result is wrong, if exportslim itself crashes, or if a
file fails that ``lower`` gave no warning of.
"""

import argparse
import collections
import contextlib
import fnmatch
import gc
import itertools
import logging
import multiprocessing
import os
import sys
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import exportslim
from exportslim.errors import summary_of
from exportslim.runtime import LoadedMethod, set_threads
from tests.kit import Model

MATCHES, UNFIT, ANNOUNCED, WRONG, FAILS = "matches", "does not export", "announced", "WRONG", "FAILS"
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 4e-2}
_SECONDS = 240
# Their results are uninitialized, or they are not functions of dense tensors.
_LEFT_OUT = ["*empty*", "resize*", "*sparse*", "jiterator*"]
_SPECIAL = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0])


def name_of(info):
    return f"{info.name}.{info.variant_test_name}".rstrip(".")


def samples_of(info, dtype, count):
    """Return samples from all over the operator's list, as arguments and keywords. None is random."""
    torch.manual_seed(0)
    dense = lambda x: x.detach().clone(memory_format=torch.contiguous_format)
    as_lists = lambda x: list(x) if isinstance(x, torch.Size) else x
    samples = list(itertools.islice(info.sample_inputs("cpu", dtype), 400))
    count = min(count, len(samples))
    chosen = [samples[(len(samples) - 1) * i // max(count - 1, 1)] for i in range(count)]
    calls = [(tuple(map(as_lists, (sample.input, *sample.args))), sample.kwargs) for sample in chosen]
    return [call for call in tree_map_only(torch.Tensor, dense, calls) if not draws(info, call)]


def draws(operator, sample):
    """Some of the database's operators set the seed themselves, so the generator's state would not tell."""

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            before = torch.get_rng_state()
            result = function(*args, **kwargs or {})
            seen.append(not torch.equal(before, torch.get_rng_state()))
            return result

    seen, (args, kwargs) = [], tree_map_only(torch.Tensor, torch.clone, sample)
    with Watch(), contextlib.suppress(RuntimeError):  # the judge reports a sample that eager refuses
        operator(*args, **kwargs)
    return any(seen)


def with_special_values(sample):
    """Return the sample with NaN, the infinities and zero in its first operand."""
    (x, *rest), kwargs = sample
    if isinstance(x, torch.Tensor) and x.is_floating_point():
        places = torch.randperm(x.numel())[: len(_SPECIAL)]
        x = x.flatten().index_put([places], _SPECIAL[: len(places)].to(x.dtype)).view(x.shape)
    return (x, *rest), kwargs


def as_model(operator, samples):
    """Return a model that calls the operator on each sample, and its inputs. Complex results are pairs."""
    leaves, structure = tree_flatten(samples)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def body(_, *inputs):
        filled = dict(enumerate(leaves)) | dict(zip(places, inputs, strict=True))
        results = [operator(*args, **kwargs) for args, kwargs in tree_unflatten(filled.values(), structure)]
        tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]

    return Model(body), tuple(leaves[place] for place in places)


def difference(want, got):
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return f"{want.dtype}{list(want.shape)} became {got.dtype}{list(got.shape)}"
    if not want.is_floating_point():
        return None if torch.equal(want, got) else "values differ"
    tolerance, finite = _TOLERANCES.get(want.dtype, 1e-4), want[want.isfinite()]
    scale = max(float(finite.abs().max()), 1e-3) if finite.numel() else 1
    if torch.allclose(want, got, tolerance, tolerance * scale, equal_nan=True):
        return None
    return f"values differ by {float((want - got).abs().nan_to_num(0).max()) / scale:.2g} of the largest"


def judge(operator, samples, target):
    model, inputs = as_model(operator, samples)
    try:
        want = model(*(x.clone() for x in inputs))
        program = torch.export.export(model, tuple(x.clone() for x in inputs))
    except Exception as error:
        return UNFIT, summary_of(error)
    if not want:
        return UNFIT, "no tensor results"
    try:
        lowered = exportslim.lower(program, target)
    except exportslim.PassError as error:  # This is a crash of ours. ExecuTorch's is a LoweringError.
        return FAILS, summary_of(error)
    except exportslim.ExportslimError as error:
        return ANNOUNCED, summary_of(error)
    if missing := lowered.report.lowering.missing_kernels:
        return ANNOUNCED, f"{missing[0].operator}: {missing[0].problem}"
    got = LoadedMethod(lowered.buffer)(*inputs)[-len(want) :]
    faults = [fault for a, b in zip(want, got, strict=True) if (fault := difference(a, b))]
    return (WRONG, faults[0]) if faults else (MATCHES, "")


def judge_in_a_child(*call):
    """The runtime aborts the process on some faults."""

    def work():
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        try:
            there.send(judge(*call))
        except Exception as error:
            there.send((FAILS, summary_of(error)))

    context = multiprocessing.get_context("fork")
    here, there = context.Pipe()
    child = context.Process(target=work)
    child.start()
    child.join(_SECONDS)
    child.kill()
    return here.recv() if here.poll() else (FAILS, f"the process ended with status {child.exitcode}")


def verdict_on(info, samples, target):
    """Return the worst verdict on the operator's samples, with the sample that got it."""
    if (together := judge_in_a_child(info, samples, target))[0] in (MATCHES, ANNOUNCED):
        return together
    outcome = (UNFIT, "")
    for sample in samples:
        verdict, words = judge_in_a_child(info, [sample], target)
        if verdict not in (MATCHES, UNFIT):
            shown = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}"[6:], sample)
            return verdict, f"{words} <- {shown}"
        outcome = (MATCHES, "") if verdict == MATCHES else outcome
    return outcome if together[0] == UNFIT else together


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--dtype", default="float32", help="an operator that lacks it gets int64")
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument("--target", default="xnnpack")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth operator")
    parser.add_argument("--special", action="store_true", help="put NaN and infinities into the inputs")
    parser.add_argument("--start", metavar="NAME", help="resume at this operator")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    set_threads(1)
    from torch.testing._internal.common_methods_invocations import op_db

    judge(
        lambda x: x.sort().values @ x.tanh(), [((torch.eye(2),), {})], options.target
    )  # pays for the imports
    gc.freeze()  # or each child's collections would walk, and so copy, all of it
    matches = lambda info, patterns: any(fnmatch.fnmatch(name_of(info), each) for each in patterns)
    chosen = [info for info in op_db if matches(info, options.patterns) and not matches(info, _LEFT_OUT)]
    chosen = chosen[list(map(name_of, chosen)).index(options.start) if options.start else 0 :]
    counts = collections.Counter()
    for info in chosen[:: options.every]:
        dtypes = [
            d for d in (getattr(torch, options.dtype), torch.int64) if d in info.supported_dtypes("cpu")
        ]
        if dtypes:
            samples = samples_of(info, dtypes[0], options.samples)
            samples = list(map(with_special_values, samples)) if options.special else samples
            verdict, words = verdict_on(info, samples, options.target)
            counts[verdict] += 1
            print(f"{verdict} {name_of(info)}: {' '.join(words.split())}".rstrip(": "), flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(bool(counts[WRONG] or counts[FAILS]))


if __name__ == "__main__":
    sys.exit(main())
