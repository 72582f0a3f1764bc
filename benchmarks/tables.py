"""Generates the tables in docs/speed.md from the files in results/.

python benchmarks/tables.py
"""

import json
import re
from pathlib import Path
from statistics import mean, median

PAGE_PATH = Path(__file__).parents[1] / "docs" / "speed.md"
RESULTS_DIRECTORY = Path(__file__).with_name("results")
PHASES = ("data", "compiling", "pipeline", "steps", "validation", "saving")


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def format_spread(values, digits=0):
    """The median, and the range of several values."""
    low, middle, high = (f"{f(values):,.{digits}f}" for f in (min, median, max))
    return f"{middle} ({low}-{high})" if len(values) > 1 else middle


def format_accuracies(values):
    return f"{mean(values):.2%} ({', '.join(f'{value:.2%}' for value in values)})"


def create_row(title, ours, peer_name, peer, digits=0, *, is_time=False):
    speedup = (median(ours) / median(peer)) ** (-1 if is_time else 1)
    peer_cell = f"{peer_name}: {format_spread(peer, digits)}"
    return [title, format_spread(ours, digits), peer_cell, f"{speedup:.2f}x"]


def format_comparison(rows, results):
    table = format_table(["Measure", "tsr_jax", "Peer, in its best mode", "Our speed"], rows)
    return f"{table}\n\nHardware: {results['device']}. {results['versions']}."


def get_column(runs, key):
    return [run[key] for run in runs]


def format_training(results):
    modes, resnet_seconds = results["modes"], get_column(results["resnet"], "seconds")
    rows = [
        create_row(
            title,
            get_column(results[key], "command"),
            f"ResNet-18, {modes['resnet']}",
            resnet_seconds,
            1,
            is_time=True,
        )
        for key, title in [
            ("warm", "`fast`, whole command, s"),
            ("cold", "The same with an empty compile cache"),
        ]
    ]
    for key in ("fast", "best", "cnn", "lenet", "keras"):
        name = "lenet" if key == "keras" else key
        ours, peer = (get_column(results[key], side) for side in ("ours", "peer"))
        peer_name = f"{'Keras' if key == 'keras' else 'PyTorch'}, {modes[key]}"
        rows.append(create_row(f"`{name}`, images/s", ours, peer_name, peer))
    ours, peer = (get_column(results["preparation"], side) for side in ("ours", "peer"))
    rows.append(
        create_row("Preparing 51,839 images, s", ours, "Pillow loop", peer, 1, is_time=True)
    )

    evaluations = sorted(results["evaluation"], key=lambda run: run["seed"])
    phase_rows = []
    for key, title in [("cold", "Empty compile cache"), ("warm", "Later run")]:
        seconds = [median(get_column(results[key], phase)) for phase in PHASES]
        other_seconds = median(get_column(results[key], "command")) - sum(seconds)
        phase_rows.append([title, *(f"{value:.1f}" for value in (other_seconds, *seconds))])
    return "\n\n".join(
        [
            format_comparison(rows, results),
            f"Test accuracy of `fast` at seeds 0-{len(evaluations) - 1}: "
            f"{format_accuracies(get_column(evaluations, 'accuracy'))}. `eval.py` takes "
            f"{format_spread(get_column(evaluations, 'seconds'), 1)} s on it, report included.\n"
            "The ResNet-18's test accuracy: "
            f"{format_accuracies(get_column(results['resnet'], 'accuracy'))}.",
            format_table(["Seconds of `fast`", "imports and exit", *PHASES], phase_rows),
        ]
    )


def format_prediction(results):
    rows = []
    for key, title, digits, is_time in [
        ("command", "Whole command on one file, s", 2, True),
        ("latency", "One file, warm, ms", 1, True),
        ("crops", "GTSRB test files per second", 0, False),
        ("photos", "12-megapixel JPEGs per second", 1, False),
    ]:
        peers = {mode: get_column(runs, key) for mode, runs in results["peer"].items()}
        mode = (min if is_time else max)(peers, key=lambda mode: median(peers[mode]))
        ours = get_column(results["ours"], key)
        rows.append(
            create_row(title, ours, f"ResNet-18, {mode}", peers[mode], digits, is_time=is_time)
        )
    return format_comparison(rows, results)


def format_detection(results):
    mode = max(results["peer"], key=lambda mode: median(results["peer"][mode]))
    width, height = results["scene_size"]
    title = f"JPEG scenes per second, over {results['scene_count']} of {width}x{height}"
    row = create_row(title, results["ours"], f"YOLO26n, {mode}", results["peer"][mode], 1)
    return format_comparison([row], results)


def format_accelerator(results):
    rows = [
        create_row(
            f"`{name}` at batch {run['batch_size']}, images/s",
            run["ours"],
            "PyTorch",
            [run["peer"]],
        )
        for name in ("lenet", "cnn", "fast", "best")
        for run in [results[name]]
    ]
    gaps = ", ".join(f"`{name}` {gap:.1e}" for name, gap in results["loss_gaps"].items())
    inference = results["inference"]
    other_rows = [
        ["Largest difference from the CPU's loss, over three float32 steps", gaps],
        [
            "The shipped classifier on host arrays, images/s",
            f"{inference['images_per_second']:,.0f}",
        ],
        ["GPU memory that it reserves", f"{inference['reserved_bytes'] / 1e9:.1f} GB"],
    ]
    if detection := results.get("detection"):
        rate = detection["scenes_per_second"]
        other_rows.append(["`detect` on decoded frames, scenes/s", f"{rate:,.0f}"])
    if recipe := results.get("recipe"):
        first_seconds, *later_seconds = get_column(recipe, "compile_seconds")
        other_rows += [
            ["`fast_gpu`, seconds of steps", format_spread(get_column(recipe, "step_seconds"), 2)],
            ["Its test accuracy by seed", format_accuracies(get_column(recipe, "accuracy"))],
            ["Its seconds of compiling, first seed", f"{first_seconds:.1f}"],
            ["The same for later seeds, from the cache", format_spread(later_seconds, 1)],
        ]
    return (
        f"{format_comparison(rows, results)}\n\n{format_table(['Measure', 'Result'], other_rows)}"
    )


def render_page(page):
    """Replaces what is between <!-- name --> and <!-- /name --> for each results file."""
    formatters = {
        "training": format_training,
        "prediction": format_prediction,
        "detection": format_detection,
        "accelerator": format_accelerator,
    }
    for path in RESULTS_DIRECTORY.glob("*.json"):
        text = formatters[path.stem](json.loads(path.read_text()))
        pattern = f"(?s)(?<=<!-- {path.stem} -->\n).*(?=<!-- /{path.stem} -->)"
        page = re.sub(pattern, lambda _, text=text: text + "\n", page)
    return page


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(PAGE_PATH.read_text()))
