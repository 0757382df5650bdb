"""Trains one entry here and in PyTorch, and gives a verdict for each precision."""

import math
import statistics
import subprocess
from contextlib import closing
from dataclasses import replace

import onnx
import onnx_ir as ir
import specimens
import torch
from memopt import binaries, compiling
from memopt.checking import causality
from memopt.checking.by_name import TwinCheck
from memopt.checking.graphs import read_graph
from memopt.checking.pinning import pin_draws
from memopt.checking.steps import UncheckedError
from memopt.checking.watching import Shaker
from memopt.data.preparing import list_varying
from memopt.data.tasks import choose_media_task
from memopt.errors import MemoptError
from memopt.models.pretrained import has_one_dense_attention
from memopt.models.weights import Weights
from memopt.runtime.sessions import Opening, Session
from reference import Outcome
from results import Verdict

RELATIVE_ERROR, ABSOLUTE_ERROR, BF16_ERROR_RATIO = 1e-4, 1e-7, 1.5
# As in the check that finetune makes.
_SHAKEN_RUNS, _NOISE_FACTOR = 4, 4
# After one SGD step this long, the change of a weight is its gradient with all its digits.
_RATE = 2.0**40


def _export(specimen, weights, work):
    """Dropout that no config turns off, and other random numbers, are PyTorch's."""
    graph, *_ = compiling.export_cached(specimen.source, weights.model, specimen.shapes)
    reference = specimen.reference
    if not reference.draws:
        return graph
    model = read_graph(graph)
    if pin_draws(model.graph, reference.draws, None).changes_draws:
        reference.first = reference.take_step(specimen.batches[0])
    onnx.save(ir.to_proto(model), pinned := work / "pinned.onnx")
    return pinned


def _compile(graph, precision, device, program):
    plan = [f"--precision={precision}", "--optimizer=sgd", "--no-clip"]
    plan += ["--target=cpu"] * (device == "cpu")
    line = [binaries.find_tool("compile"), graph, *plan, "-o", program]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"memopt-compile ends with {done.returncode}: {done.stderr[-600:]}")


def _take_steps(opening, specimen, count):
    """Each starts from the checkpoint."""
    start, saved = specimen.reference.start, opening.program.with_suffix(".state")
    with closing(Session(opening)) as session:
        trained = [each for each in session.describe()["variables"] if each["role"] == "Trained"]
        if count > 1:
            session.use_file("save_checkpoint", saved)
        for index, batch in enumerate(specimen.batches[:count]):
            if index:
                session.use_file("load_checkpoint", saved)
            rows = {name: each.numpy() for name, each in specimen.select_inputs(batch).items()}
            result = session.train(rows, None, {"learning_rate": _RATE, "weight_decay": 0.0})
            ends = {
                x["name"]: torch.as_tensor(session.read_variable(x["name"], x["shape"], "float32"))
                for x in trained
            }
            loss = math.nan if result["skipped"] else result["loss"]
            yield Outcome(loss, {n: (start[n].double() - x) / _RATE for n, x in ends.items()})


def _measure_errors(ours, exact):
    """For the loss and each gradient, the norms of its error and of itself. An absent one is 0."""
    zero = torch.zeros(())
    names = dict.fromkeys([*exact.gradients, *ours.gradients])
    pairs = {n: (ours.gradients.get(n, zero), exact.gradients.get(n, zero)) for n in names}
    errors = {n: ((a.double() - b).norm().item(), b.norm().item()) for n, (a, b) in pairs.items()}
    return errors | {"the loss": (abs(ours.loss - exact.loss), abs(exact.loss))}


def _list_excesses(ours, theirs):
    return {
        name: (error, size)
        for name, (error, size) in _measure_errors(ours, theirs).items()
        if not error <= RELATIVE_ERROR * size + ABSOLUTE_ERROR
    }


def judge_fp32(ours, theirs):
    if not (excesses := _list_excesses(ours, theirs)):
        return Verdict.AGREES, ""
    error, size = excesses[worst := max(excesses, key=excesses.get)]
    return Verdict.DIFFERS, f"{worst} is off by {error:.2g} of {size:.2g}; {len(excesses)} differ"


def judge_bf16(ours, theirs, exact):
    """Each is a list of steps."""

    def find_median(steps):
        errors = (_measure_errors(*pair).values() for pair in zip(steps, exact, strict=True))
        return statistics.median(error / size for each in errors for error, size in each if size)

    if not all(math.isfinite(each.loss) for each in ours):
        return Verdict.DIFFERS, "a step is not finite"
    error, allowed = find_median(ours), find_median(theirs)
    verdict = Verdict.AGREES if error <= BF16_ERROR_RATIO * allowed else Verdict.DIFFERS
    return verdict, f"its error is {error:.2g}, and PyTorch's {allowed:.2g}"


def _is_rounding(specimen, ours):
    """Whether PyTorch's own result moves about as far when its rounding errors change."""
    reference, batch = specimen.reference, specimen.batches[0]
    left = _list_excesses(ours, reference.first)
    for seed in range(_SHAKEN_RUNS):
        noises = _measure_errors(reference.take_step(batch, shaker=Shaker(seed)), reference.first)
        left = {n: x for n, x in left.items() if not x[0] <= _NOISE_FACTOR * noises[n][0]}
    return not left


def _compare_fp32(specimen, opening):
    (ours,) = _take_steps(opening, specimen, 1)
    verdict, reason = judge_fp32(ours, specimen.reference.first)
    if verdict == Verdict.DIFFERS and _is_rounding(specimen, ours):
        return Verdict.ROUNDS, reason
    return verdict, reason


def _compare_bf16(specimen, opening):
    reference, batches = specimen.reference, specimen.batches
    exact = [reference.first, *map(reference.take_step, batches[1:])]
    try:
        theirs = [reference.take_step(batch, autocast=True) for batch in batches]
    # Some models mix types in a way that autocast does not mend.
    except RuntimeError:
        try:
            theirs = [reference.take_step(batch, dtype=torch.bfloat16) for batch in batches]
        except RuntimeError as error:
            return Verdict.UNTESTED, f"PyTorch fails in bf16: {error}"
    return judge_bf16(list(_take_steps(opening, specimen, len(batches))), theirs, exact)


def _check_as_finetune(specimen):
    """With rows end to end, or else exported for any length. A false alarm there stops a user."""
    source, shapes = specimen.source, specimen.shapes
    rows = specimen.select_inputs(specimen.batches[0])
    if not source.task.reads_media:
        (length,), packs = shapes.lengths, has_one_dense_attention(source.config)
        shapes = replace(
            shapes,
            lengths=[length, length // 2],
            varying=list_varying(source.task, list(rows)),
            packing=[f"--row-lengths={length}"] * packs,
        )
    try:
        compiling.try_packed(
            lambda x: TwinCheck(source, source.build_empty(()), rows, x).run(), shapes
        )
    except UncheckedError as error:
        # Where the compiler refuses the check's step, it would refuse the run's own.
        if str(error).startswith("memopt-"):
            raise RuntimeError(str(error)) from error


def judge(entry, trials, work):
    """Yields a verdict and its reason for each of `trials`, which are precisions with devices."""
    try:
        made = specimens.make(entry, folder := work / "model")
        choose_media_task(entry.kind, made[0].model.config, entry.task)
        specimen = specimens.open_as_user(entry, folder, *made)
        weights = Weights(specimen.source, seed=0)
        if entry.task.is_causal:
            causality.require(specimen.reference.model, specimen.select_inputs(specimen.batches[0]))
        graph, weights_map = _export(specimen, weights, work), weights.find_map()
        if ("fp32", "cpu") in trials:
            _check_as_finetune(specimen)
    except specimens.UntestedError as error:
        yield from [(Verdict.UNTESTED, str(error))] * len(trials)
        return
    except MemoptError as error:
        verdict = Verdict.DIFFERS if "as PyTorch does" in str(error) else Verdict.REFUSED
        yield from [(verdict, str(error).replace(str(folder), entry.kind))] * len(trials)
        return
    for precision, device in trials:
        _compile(graph, precision, device, program := work / f"{precision}.mopt")
        compare = _compare_fp32 if precision == "fp32" else _compare_bf16
        yield compare(specimen, Opening(program, device, weights_map))
