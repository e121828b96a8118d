"""Writes the speed tables of the README and docs/performance.md, and the chart, from the files in results/.

Each table replaces the text between the lines `<!-- table: NAME -->` and `<!-- end -->` of a page. A "row" is
one benchmark of `python -m prime_kernels bench`. A "cell" is a row's timing for one model, one projection and
one number of tokens.
"""

import json
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "results"
ROOT = FOLDER.parent.parent
PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"
# The figures for the three models in MODELS, over which the means are taken.
MAIN = FOLDER / "main.json"
X = "\N{MULTIPLICATION SIGN}"

Cells = list[dict[str, Any]]
# A table's column: its heading, and a function that turns one row's cells into the column's text.
Column = tuple[str, Callable[[Cells], str]]


def mean(cells: Cells) -> str:
    return f"{statistics.geometric_mean(cell['speedup'] for cell in cells):.2f}"


def speedup(cells: Cells) -> str:
    return f"{mean(cells)}{X}"


def extremes(cells: Cells, key: str, style: str) -> str:
    """Returns "least to most" for `key`, or one number if the two print the same."""
    values = [cell[key] for cell in cells]
    return " to ".join(dict.fromkeys(format(value, style) for value in (min(values), max(values))))


def where(key: str, value: object, heading: str, text: Callable[[Cells], str] = speedup) -> Column:
    """Returns a column that shows only the cells whose `key` equals `value`."""
    return heading, lambda cells: text([cell for cell in cells if cell[key] == value])


def with_time(cells: Cells) -> str:
    return f"{speedup(cells)} ({cells[0]['ours_us'] / 1e3:.1f} ms)"


AGAINST: Column = "against", lambda cells: cells[0]["against"]
SPEEDUP: Column = "mean speedup", lambda cells: f"**{speedup(cells)}**"
RANGE: Column = "range of speedups", lambda cells: f"{extremes(cells, 'speedup', '.2f')}{X}"
RATE: Column = "our rate", lambda cells: f"{extremes(cells, 'rate', '.0f')} {cells[0]['unit']}"
TIME: Column = "our time, µs", lambda cells: extremes(cells, "ours_us", ".0f")
MODELS = {"qwen3": "Qwen3", "dsv3_ep8": "DeepSeek", "glm45_air": "GLM"}
TOKENS = 1, 16, 128, 512
OTHER_MODELS = "gpt_oss", "mixtral", "granite", "many_small"

STEPS = {
    "layer_bf16": 'training step, `"bf16"`',
    "layer_mxfp8": 'training step, `"mxfp8"`',
    "layer_mxfp8_cached": "the same with a full `weight_cache`",
    "layer_nvfp4": 'training step, `"nvfp4"`',
}
TRAINING = STEPS | {
    "layer_fp8_block": 'training step, `"fp8_block"`',
    "layer_fp8_block_cached": "the same with a full `weight_cache`",
    "layer_nvfp4_a8": 'training step, `"nvfp4_a8"`',
    "layer_nvfp4_a8_cached": "the same with a full `weight_cache`",
    "layer_nvfp4_a16": 'training step, `"nvfp4_a16"`',
    "layer_nvfp4_a16_cached": 'the same with `backward="dequant_mxfp8"` and a full cache',
    "layer_mxfp4_a8": 'training step, `"mxfp4_a8"`',
    "layer_mxfp4_a16": 'training step, `"mxfp4_a16"`',
    "layer_bf16_forward": 'forward pass alone, `"bf16"`',
}
ROLLOUTS = {"decode_layer": 'rollout layer, `"nvfp4"`', "decode_gemm": "rollout GEMM, NVFP4 weights"}
PEERS = {
    "decode_gemm_humming": "rollout GEMM, NVFP4 weights",
    "decode_gemm_nvfp4_a8_humming": "rollout GEMM, NVFP4 weights by FP8",
    "decode_gemm_mxfp4_a8_humming": "rollout GEMM, MXFP4 weights by FP8",
    "mxfp8_gemm_deepgemm": "training GEMM, MXFP8",
    "fp8_block_gemm_deepgemm": "training GEMM, block FP8",
    "nvfp4_a8_gemm_humming": "training GEMM, NVFP4 weights by FP8",
    "mxfp4_a8_gemm_humming": "training GEMM, MXFP4 weights by FP8",
    "layer_bf16_sonic": 'training step, `"bf16"`',
}
KERNELS = {
    "nvfp4_gemm": "the NVFP4 GEMM op",
    "nvfp4_forward": "`nvfp4_moe.grouped_gemm`, with both quantizers",
    "mxfp8_gemm": "the MXFP8 GEMM op",
    "mxfp8_gemm_exact": "the same with `exact=True`",
    "mxfp8_gemm_without_slabs": "the MXFP8 GEMM op on weights that are not rebased in slabs",
    "fp8_block_gemm": "the block FP8 GEMM op",
    "nvfp4_a8_gemm": 'the GEMM of `"nvfp4_a8"`',
    "mxfp4_a8_gemm": 'the GEMM of `"mxfp4_a8"`',
    "mxfp8_weight_gradient": "the MXFP8 weight gradient op",
    "mxfp8_forward": "`mxfp8_moe.grouped_gemm`, with both quantizers",
    "mxfp8_cached": "the same on weights that were quantized before",
    "grouped_experts": "`grouped_experts`, forward and backward",
    "bf16_gemm_1_held": "the BF16 GEMM op, while another kernel holds 1 SM",
    "bf16_gemm_16_held": "the same while it holds 16 SMs",
    "nvfp4_quantize": "quantizing activations to NVFP4",
    "nvfp4_quantize_46": "the same with 4over6",
    "nvfp4_quantize_weights": "quantizing weights to NVFP4",
    "nvfp4_quantize_search": "the same with `scale_search=True`",
    "mxfp8_quantize": "`mxfp8_moe.quantize_rows`",
}
OTHER_BACK_ENDS = {
    "layer_bf16_portable": '`sm80`: training step, `"bf16"`',
    "bf16_portable": "`sm80`: the BF16 GEMM op",
    "nvfp4_portable": "`sm80`: the NVFP4 GEMM op",
    "mxfp8_portable": "`sm80`: the MXFP8 GEMM op",
    "bf16_sm120": "`sm120`: the BF16 GEMM op",
}
LORA = {
    "our_lora": 'our LoRA on experts frozen in `"nvfp4_a16"`',
    "our_lora_a8": 'the same in `"nvfp4_a8"`',
    "our_bf16_step": 'training all the weights with our `"bf16"`',
    "pefts_lora": "PEFT's LoRA on BF16 experts, with torch's grouped GEMM",
}
DENSE = {
    **{f"linear_{name}": f'`linear`, `"{name}"`, 8192 rows' for name in ("nvfp4", "nvfp4_a16", "mxfp8")},
    "linear_decode_nvfp4_a16": '`linear`, `"nvfp4_a16"`, 1 and 8 rows',
    "linear_nvfp4_gelu_quantize": "`linear` with a bias, GELU and a quantized output, 8192 rows",
    "linear_split": "`linear`, `batch_invariant=False`, K = 32768, N = 2048, 1 to 512 rows",
    "linear_step_narrow": '`linear`, `"bf16"`, forward and backward in a CUDA graph, M = 2^18, K = N = 256',
    "rmsnorm_nvfp4": "`rmsnorm_quantize`, 8192 rows",
    "fp8_matmul_bf16": "`fp8.matmul`, 8192 rows",
}
OPTIMIZER = {
    "adamw_fp32_torch": "`AdamW` in FP32",
    "adamw_bf16_torch": "`AdamW` in BF16",
    "adamw_bf16_mxfp8": "the same, writing an MXFP8 copy",
    "adamw_stochastic_bf16": "`stochastic_rounding=True`, with BF16 moments",
    "adamw_stochastic_fp32": "the same with FP32 moments",
}
CPU = {"nvfp4_forward_cpu": "`nvfp4_moe.grouped_gemm`", "mxfp8_forward_cpu": "`mxfp8_moe.grouped_gemm`"}
ENGINES = {
    "bf16": "vLLM's BF16",
    "fp8": "vLLM's block FP8",
    "marlin": "vLLM's Marlin, NVFP4",
    "humming": "vLLM's Humming, NVFP4",
}
LOADS = {
    "decode_1": "1 sequence",
    "decode_16": "16 sequences",
    "decode_128": "128 sequences",
    "prefill": "prefill",
}
OUR_ENGINES = {name: f"`{name}`" for name in ("prime_nvfp4_a16", "prime_nvfp4_a8")}


def markdown(headings: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    first, *others = (f"| {' | '.join(line)} |\n" for line in (headings, *lines))
    return first + "|---" * len(headings) + "|\n" + "".join(others)


def table(cells: Cells, rows: dict[str, str], *columns: Column, names_rows: bool = True) -> str:
    """Returns a table with a line for each of `rows`, which maps a benchmark's name to its label.

    With `names_rows`, a last column gives the name to pass to `bench --row`.
    """
    lines = []
    for row, label in rows.items():
        if not (found := [cell for cell in cells if cell["row"] == row]):
            sys.exit(f"The files in {FOLDER} have no figures for the row {row}.")
        lines.append([label, *(text(found) for _, text in columns), *[f"`{row}`"] * names_rows])
    return markdown(["ours", *(heading for heading, _ in columns), *["`--row`"] * names_rows], lines)


def tokens_heading(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"


def cards_table(h100: Cells, h200: Cells) -> str:
    def us(cells: Cells, model: str, tokens: int) -> float:
        key = "decode_layer_a16", model, tokens
        return next(cell["ours_us"] for cell in cells if (cell["row"], cell["model"], cell["tokens"]) == key)

    return markdown(
        ["µs on an H100 / on an H200", *map(tokens_heading, TOKENS)],
        [
            [name, *(f"{us(h100, model, count):.1f} / {us(h200, model, count):.1f}" for count in TOKENS)]
            for model, name in MODELS.items()
        ],
    )


def prime_rl_table(runs: dict[tuple[str, bool, str], Any]) -> str:
    def text(what: str, compiled: bool, recipe: str) -> str:
        if not (run := runs.get((what, compiled, recipe))):
            return "not timed"
        ratio = runs[what, compiled, "torch"]["us"] / run["us"]
        gain = "" if recipe == "torch" else f" (**{ratio:.2f}{X}**)"
        return f"{run['us'] / 1e3:.1f} ms{gain}, {run['peak_bytes'] / 2**30:.1f} GiB"

    columns = list(dict.fromkeys(key[:2] for key in runs))
    theirs = {"torch": "Prime-RL's BF16", "deepgemm": "Prime-RL's FP8"}
    return markdown(
        ["experts", *(f"{what}, {'compiled' if compiled else 'eager'}" for what, compiled in columns)],
        [
            [theirs.get(recipe, f'`"{recipe}"`'), *(text(*column, recipe) for column in columns)]
            for recipe in dict.fromkeys(key[2] for key in runs)
        ],
    )


def vllm_table(engines: dict[str, Any]) -> str:
    def rate(name: str, load: str) -> str:
        gains = ", ".join(
            f"**{engines[name][load] / engines[other][load]:.2f}{X}**" for other in ("bf16", "fp8")
        )
        return f"{engines[name][load]} ({gains})" if name in OUR_ENGINES else str(engines[name][load])

    def reload(run: dict[str, Any]) -> str:
        share = f", of which quantizing takes {run['quantizing_s']:.2f} s" if run.get("quantizing_s") else ""
        return f"{run['reload_s']:.2f} s{share}" if "reload_s" in run else "not timed"

    return markdown(
        ["experts, tokens a second", *LOADS.values(), "reloading the weights"],
        [
            [label, *(rate(name, load) for load in LOADS), reload(engines[name])]
            for name, label in (ENGINES | OUR_ENGINES).items()
        ],
    )


def vllm_layer_table(engines: dict[str, Any]) -> str:
    loads = {"decode_1": "1 sequence"} | {f"decode_{count}": f"{count} sequences" for count in TOKENS[1:]}

    def line(name: str) -> list[str]:
        if name in ENGINES:
            return [ENGINES[name], "", *(f"{engines[name][load]:.1f}" for load in loads)]
        ours, other = engines[name], "bf16" if name == "prime_bf16" else "fp8"
        times = (f"{ours[load]:.1f} (**{engines[other][load] / ours[load]:.2f}{X}**)" for load in loads)
        return [f"`{name}`", ENGINES[other], *times]

    return markdown(["experts, µs a layer", "against", *loads.values()], [line(name) for name in engines])


def vllm_lora_table(engines: dict[str, Any]) -> str:
    def line(name: str, label: str, adapters: int) -> list[str]:
        run, bare = engines[f"{name}+{adapters}" if adapters else name], engines[name]
        kept = {load: f" ({run[load] / bare[load]:.2f}{X})" if adapters else "" for load in LOADS}
        return [label, str(adapters), *(f"{run[load]}{kept[load]}" for load in LOADS)]

    labels = {"marlin": ENGINES["marlin"], "prime_nvfp4_a16": OUR_ENGINES["prime_nvfp4_a16"]}
    return markdown(
        ["experts, tokens a second", "adapters", *LOADS.values()],
        [line(*engine, adapters) for engine in labels.items() for adapters in (0, 1, 4)],
    )


def transformers_table(steps: dict[str, float], rates: dict[str, dict[str, float]]) -> str:
    baseline = "grouped_mm"

    def line(name: str) -> list[str]:
        def cell(text: str, gain: float) -> str:
            return text if name == baseline else f"{text} (**{gain:.2f}{X}**)"

        decoding = [
            cell(f"{rates[name][batch]:.0f}", rates[name][batch] / rate) if name in rates else "not timed"
            for batch, rate in rates[baseline].items()
        ]
        return [f"`{name}`", cell(f"{steps[name]:.1f}", steps[baseline] / steps[name]), *decoding]

    headings = (
        "`experts_implementation`",
        "training step, ms",
        *(f"tokens a second at batch {batch}" for batch in rates[baseline]),
    )
    return markdown(headings, [line(name) for name in steps])


def gib(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"


def lora_table(h100: dict[str, Any], h200: dict[str, Any]) -> str:
    sizes = "weight_and_gradient_bytes", "peak_bytes"
    return markdown(
        ["one layer's experts", "on an H100", "on an H200", "weights and their gradients", "peak memory"],
        [
            [
                label,
                *(f"{card[name]['ms']:.2f} ms" for card in (h100, h200)),
                *(gib(h100[name][size]) for size in sizes),
            ]
            for name, label in LORA.items()
        ],
    )


def models_table(tuning: dict[str, Any], loading: dict[str, Any]) -> str:
    rate = f"{tuning['tokens_per_second']:.0f} tokens a second"
    load = f"{loading['seconds']:.1f} s for {gib(loading['model_bytes'])}"
    return markdown(
        ["a whole model, with random weights", "speed", "peak GPU memory"],
        [
            ["LoRA steps on Qwen3-30B-A3B", rate, gib(tuning["peak_bytes"])],
            ["`load_model` on gpt-oss-20b in MXFP4", load, gib(loading["peak_gpu_bytes"])],
        ],
    )


def figures(name: str) -> Any:
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def tables() -> dict[str, str]:
    main, h200, lora, eager = map(figures, ("main", "h200", "lora", "transformers"))
    cells = main["cells"]
    peak = where(
        "model", "qwen3", "peak memory, Qwen3", lambda cells: f"{cells[0]['peak_bytes'] / 2**30:.1f} GiB"
    )
    four_bits = {"decode_layer_a16": 'rollout layer, `"nvfp4_a16"`'} | ROLLOUTS
    rollouts = (
        {
            f"decode_layer_{name}": f'rollout layer, `"{name}"`'
            for name in ("bf16", "mxfp8", "fp8_block", "mxfp4_a8", "mxfp4_a16")
        }
        | {"decode_layer_a8": 'rollout layer, `"nvfp4_a8"`'}
        | four_bits
        | {"decode_gemm_standard": "the same in the standard layout"}
    )
    by_tokens = [where("tokens", count, tokens_heading(count)) for count in TOKENS]
    by_model = [where("model", model, f"`{model}`") for model in OTHER_MODELS]
    return {
        "machine": markdown(list(main["machine"]), [list(main["machine"].values())]),
        "headline": table(
            cells,
            STEPS | {"layer_nvfp4_a8": TRAINING["layer_nvfp4_a8"]} | four_bits,
            AGAINST,
            SPEEDUP,
            names_rows=False,
        ),
        "training": table(
            cells, TRAINING, SPEEDUP, *(where("model", *model, with_time) for model in MODELS.items()), peak
        ),
        "rollouts": table(cells, rollouts, SPEEDUP, *by_tokens),
        "h200": table(h200["cells"], four_bits, SPEEDUP, *by_tokens, names_rows=False),
        "cards": cards_table(cells, h200["cells"]),
        "peers": table(cells + figures("sonic")["cells"], PEERS, AGAINST, SPEEDUP, RANGE),
        "other_models": table(figures("other_models")["cells"], STEPS | ROLLOUTS, *by_model),
        "kernels": table(cells, KERNELS, AGAINST, SPEEDUP, RATE),
        "back_ends": table(cells + figures("sm120")["cells"], OTHER_BACK_ENDS, AGAINST, SPEEDUP, RANGE, RATE),
        "lora": lora_table(lora, figures("lora_h200")),
        "models": models_table(lora["model"], figures("load")),
        "dense": table(cells, DENSE, AGAINST, SPEEDUP, TIME),
        "optimizer": table(cells, OPTIMIZER, AGAINST, SPEEDUP, TIME),
        "prime_rl": prime_rl_table(
            {(c["what"], c["compiled"], c["recipe"]): c for c in figures("prime_rl")["cells"]}
        ),
        "vllm": vllm_table({run["engine"]: run for run in figures("vllm")}),
        "vllm_layer": vllm_layer_table({run["engine"]: run for run in figures("vllm_layer")}),
        "vllm_lora": vllm_lora_table({run["engine"]: run for run in figures("vllm_lora")}),
        "transformers": transformers_table(eager["step_ms"], eager["tokens_per_second"]),
        "host": markdown(
            ["call", "host time, µs"], [[name, f"{us:.0f}"] for name, us in main["host_us"].items()]
        ),
        "cpu": table(cells, CPU, AGAINST, SPEEDUP),
    }


def with_tables(page: str) -> str:
    """Returns the text of `page` with each of its tables made anew."""
    made = tables()
    pattern = r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: f"{found[1]}\n{made[found[2]]}\n{found[3]}", page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
    plot = ROOT / "examples" / "plot_speed.py", ROOT / "docs" / "images" / "speed.png", MAIN
    subprocess.run([sys.executable, *plot], check=True)
