"""Number formats and phrases that the reports and the terminal share."""

from collections.abc import Sequence

_MAX_LISTED_NAMES = 3


def format_percent(fraction: float | None, digits: int = 1) -> str:
    """Prints 0% and 100% only if they are exact."""
    if fraction is None:
        return "–"
    resolution = 10 ** -(digits + 2)
    if 0 < fraction < resolution / 2:
        return f"<{resolution:.{digits}%}"
    return f"{min(fraction, 1 - resolution) if fraction < 1 else fraction:.{digits}%}"


def format_count(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_names(names: Sequence[str]) -> str:
    items = [f"“{name}”" for name in names[:_MAX_LISTED_NAMES]]
    if len(names) > len(items):
        items.append(f"{len(names) - len(items):,} more")
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def format_range(low: float, high: float) -> str:
    bounds = (f"{value:.0f}" if value >= 10 else f"{value:.2g}" for value in (low, high))
    return "-".join(dict.fromkeys(bounds))


def describe_leaks(metrics: dict) -> str:
    """`metrics` is the content of a metrics.json, for classification or for detection."""
    unit, score = ("scene", "AP") if "average_precision" in metrics else ("image", "accuracy")
    if metrics["leaked_count"] is None:
        return (
            "Leaks are unknown: the model has no fingerprints of its training images, "
            "and they could not be recovered from its training data."
        )
    if not metrics["leaked_count"]:
        return f"Leaks: no scored {unit} was found in the model's training data."
    remainder = metrics["without_leaks"]
    sentence = (
        f"Leaks: the model was trained on {metrics['leaked_count']:,} of the "
        f"{format_count(metrics['count'], f'scored {unit}')}."
    )
    if remainder["accuracy"] is None:
        return f"{sentence} Nothing is left to score without them."
    return (
        f"{sentence} Without them, {score} is {format_percent(remainder['accuracy'], 2)} "
        f"on {format_count(remainder['count'], unit)}."
    )
