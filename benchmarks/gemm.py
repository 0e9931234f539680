"""Tuned dense products beside the vendor library, held to their targets. Exits with 1 if one is missed.

    half        fp16 or bf16 on CUDA beside cuBLAS, and beside Triton's autotuned product
    single      float32 through CUDA, and at 4096^3 through OpenCL too, beside cuBLAS without TF32
    cpu         float32 beside NumPy; unset OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE for it
    exhaustive  the command on a space of 1701 cases, on the CPU

Every run starts with an empty cache.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import recording
from figures import AtLeast, report

import tilewright as tw
from tilewright.baselines.gemm import compare
from tilewright.baselines.gemm_pieces import pieces_of
from tilewright.gemm import reference
from tilewright.gemm.task import copies_to_rotate
from tilewright.report.trials import write_csv
from tilewright.runtime import host
from tilewright.runtime.bandwidth import read_bandwidth
from tilewright.runtime.timing import time_in_turn
from tilewright.tuning.verify import Verifier

ALIGNED = [
    (256, 512, 1024),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (1, 6144, 4096),
    (16, 4096, 14336),
    (64, 28672, 4096),
    (128, 4096, 4096),
    (512, 6144, 4096),
    (2048, 14336, 4096),
    (1760, 128, 1760),
    (512, 16, 500000),
]
SMALL_MODELS = [
    (256, 2304, 768),  # GPT-2: attention's input, for a prompt
    (128, 3072, 768),  # GPT-2: the MLP's input
    (256, 768, 3072),  # GPT-2: the MLP's output
    (384, 768, 768),  # BERT base: attention's output
    (512, 1536, 384),  # MiniLM: the MLP's input
    (197, 768, 768),  # ViT-B: attention's output, for one image
    (1500, 384, 1536),  # Whisper tiny: the encoder's MLP
    (32, 4864, 896),  # Qwen2.5 0.5B: the MLP's gate, decoding a batch
    (2048, 64, 2048),  # A LoRA of rank 64
    (512, 64, 768),  # One attention head's projection
]
UNALIGNED = [(35, 8457, 2560), (1000, 1001, 1003), (4095, 4097, 4099)]
SINGLE = [(256, 512, 1024), (1024, 1024, 1024), (1, 6144, 4096), (16, 4096, 4096), (128, 4096, 4096)]
CPU_SQUARES = [(1024, 1024, 1024), (2048, 2048, 2048)]
CPU_SMALL = [(64, 64, 64), (16, 4096, 4096), (35, 700, 2048)]
SPACE = Path(__file__).parents[1] / "examples" / "gemm_space.toml"


def named(shape):
    return "x".join(map(str, shape))


def chosen(shapes, args):
    return [shape for shape in shapes if not args.shapes or named(shape) in args.shapes]


def show(op, seconds, peer, peer_seconds, *notes):
    flops, nbytes = op._problem.flops, sum(op._problem.nbytes)
    rate = f"{flops / seconds / 1e12:.3g} TFLOP/s, {nbytes / seconds / 1e9:.0f} GB/s"
    search = f"{len(op.tuning.trials)} trials in {op.tuning.seconds:.1f} s"
    times = f"{seconds * 1e6:.2f} us, {peer_seconds / seconds:.3f}x {peer} ({peer_seconds * 1e6:.2f} us)"
    print(f"{named(op.shape)}: " + "; ".join([times, rate, search, *notes]), flush=True)
    print(f"    {op.description.removeprefix('tilewright_gemm_')}", flush=True)


def half(args):
    from gemm_peers import through_torch, triton_products

    ratios, measured = {}, {}
    operands = {"a": f"{args.dtype}:row", "b": f"{args.dtype}:column", "device": "cuda"}
    aligned, guessed, rates = ALIGNED + SMALL_MODELS, {}, []
    for shape in chosen(aligned + UNALIGNED, args):
        op = tw.gemm.tune(*shape, **operands, budget=args.budget)
        rates.append(max(op.tuning.new_trials, 1) / op.tuning.seconds)
        if args.trials:
            write_csv(args.trials / f"{named(shape)}.csv", op.tuning, "")
        others = {
            "cuBLAS through PyTorch": through_torch(op._problem),
            "heuristic": tw.gemm.tune(*shape, **operands, budget=0)._buckets[0].program,
        }
        if args.triton:
            tritons, triton_tuning = triton_products(op._problem)
            others |= tritons
        result = compare(op, args.seconds, others)
        peer = min((name for name in result.peers if name.startswith("cuBLAS")), key=result.peers.get)
        best = result.peers[peer]
        guessed[shape] = best / result.peers["heuristic"]
        notes = [f"{guessed[shape]:.3f}x with budget=0"]
        if args.triton:
            way = min(tritons, key=result.peers.get)
            notes.append(f"{way} {best / result.peers[way]:.3f}x, tuned in {triton_tuning:.1f} s")
        show(op, result.seconds, peer, best, *notes)
        ratios[shape], measured[op._problem] = best / result.seconds, (result.seconds, best)
    bandwidth = read_bandwidth(op._device)
    rate = max(problem.flops / min(times) for problem, times in measured.items())
    print(
        f"roofline: {bandwidth / 1e9:.0f} GB/s read, and {rate / 1e12:.0f} TFLOP/s, the most that "
        "either side reached"
    )
    for shape, (problem, (seconds, _)) in zip(ratios, measured.items(), strict=True):
        print(
            f"    {named(shape)}: {max(problem.flops / rate, sum(problem.nbytes) / bandwidth) / seconds:.0%}"
        )
    yield "trials a second, geometric mean", geometric_mean(rates), None, ""
    if all(shape in ratios for shape in aligned):
        yield "aligned shapes, geometric mean", geometric_mean(map(ratios.get, aligned)), AtLeast(1.05), "x"
        yield "aligned shapes, worst", min(map(ratios.get, aligned)), AtLeast(0.97), "x"
        yield "with budget=0, geometric mean", geometric_mean(map(guessed.get, aligned)), None, "x"
    if all(shape in ratios for shape in UNALIGNED):
        yield "unaligned shapes, geometric mean", geometric_mean(map(ratios.get, UNALIGNED)), None, "x"
        yield "unaligned shapes, worst", min(map(ratios.get, UNALIGNED)), AtLeast(2.5), "x"
    for shape in chosen([(4096, 4096, 4096), *UNALIGNED], args):
        yield named(shape), ratios[shape], AtLeast(2.5 if shape in UNALIGNED else 1.0), "x"


def single(args):
    from tilewright.baselines.cublas import Gemm
    from tilewright.runtime.registry import open_device

    cuda = open_device("cuda")
    held = [
        (shape, *way) for shape in chosen([(4096,) * 3], args) for way in (("cuda", 0.85), ("opencl", 0.75))
    ]
    for shape, device, target in held + [(shape, "cuda", None) for shape in chosen(SINGLE, args)]:
        op = tw.gemm.tune(*shape, a="fp32:row", b="fp32:column", device=device, budget=args.budget)
        call = reference.check(op._problem, np.random.default_rng(1))
        checks = [call.flat]
        copies = copies_to_rotate(op._problem, cuda.info)
        sides = [
            (Verifier(op._device, checks, copies), op._buckets[0].program),
            (Verifier(cuda, checks, copies), Gemm(op._problem, pieces_of(op._problem, call), cuda)),
        ]
        for verifier, program in sides:
            verifier.run(program, checks)
        ours, peer = time_in_turn([verifier.timed(program) for verifier, program in sides], args.seconds)
        show(op, ours, "cuBLAS", peer)
        yield f"{named(shape)} in float32 through {device}", peer / ours, target and AtLeast(target), "x"


def cpu(args):
    from threadpoolctl import threadpool_info

    print(
        *(
            f"{pool['internal_api']} {pool['version']}, {pool.get('architecture')} kernels"
            for pool in threadpool_info()
        )
    )
    for layout in args.layouts:
        ratios = {}
        for shape in chosen(CPU_SQUARES + CPU_SMALL, args):
            op = tw.gemm.tune(
                *shape,
                a="fp32:row",
                b=f"fp32:{layout}",
                device="cpu",
                threads=args.threads,
                budget=args.budget,
            )
            result = compare(op, args.seconds)
            show(op, result.seconds, *result.best_peer)
            ratios[shape] = result.best_peer[1] / result.seconds
        for shape in chosen(CPU_SQUARES, args):
            yield f"{named(shape)}, B by {layout}", ratios[shape], AtLeast(0.95), "x"
        if all(shape in ratios for shape in CPU_SMALL):
            yield (
                f"small shapes, B by {layout}, geometric mean",
                geometric_mean(map(ratios.get, CPU_SMALL)),
                AtLeast(1.3),
                "x",
            )


def exhaustive(args):
    output = Path(os.environ["TILEWRIGHT_CACHE_DIR"]) / "cases.csv"
    options = ["--device=cpu", "--threads=2", f"--space={SPACE}", "--exhaustive", f"--output={output}"]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tilewright", "gemm", *options], check=True, capture_output=True)
    yield "the whole space on 2 threads", time.perf_counter() - start, 180, "s"
    with output.open() as file:
        yield (
            "verified and timed",
            sum(row["status"] == "ok" for row in csv.DictReader(file)),
            AtLeast(1701),
            "cases",
        )


def main():
    parts = {part.__name__: part for part in (half, single, cpu, exhaustive)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument(
        "--shapes", nargs="+", metavar="MxNxK", help="some of a part's shapes; by default all"
    )
    parser.add_argument(
        "--layouts", nargs="+", choices=["row", "column"], default=["row", "column"], help="of B, on the CPU"
    )
    parser.add_argument("--budget", type=float, default=20.0)
    parser.add_argument("--seconds", type=float, default=2.0, help="of turns with the peer")
    parser.add_argument("--dtype", choices=["fp16", "bf16"], default="fp16", help="for half")
    parser.add_argument("--trials", type=Path, help="a folder for each shape's trials, as CSV")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--triton", action=argparse.BooleanOptionalAction, default=True)
    recording.add_option(parser)
    args = parser.parse_args()
    print(f"host {host.processor()}, {host.cores()} cores")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = folder
        report((figure for part in args.parts for figure in parts[part](args)), args)


if __name__ == "__main__":
    main()
