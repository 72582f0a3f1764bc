"""Orders the labels of a manifest into classes, and gives numbered classes their names."""

import collections
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

from tsr_jax import signs
from tsr_jax.data import manifest
from tsr_jax.data.manifest import Record, SourceManifest
from tsr_jax.data.readers import gtsrb_evidence, name_tables
from tsr_jax.data.readers.annotations import Annotations
from tsr_jax.errors import UserError
from tsr_jax.files import normalize_name


def index_classes(records: Sequence[Record]) -> tuple[list[str], list[int]]:
    """Returns the distinct labels, and each record's index into them or NO_CLASS."""
    texts = list({record.label for record in records})
    class_labels = sort_labels(texts)
    indices = dict(zip(texts, signs.match_classes(texts, class_labels), strict=True))
    return class_labels, [indices[record.label] for record in records]


def sort_labels(labels: Collection[str]) -> list[str]:
    """Numbers sort numerically and come first. Labels that differ only in case are one class."""
    texts = sorted(set(labels) - {str(signs.NO_CLASS)}, reverse=True)
    spellings = {normalize_name(text): text for text in texts}
    keys = sorted(spellings, key=lambda key: (0, int(key)) if key.isdecimal() else (1, key))
    return [spellings[key] for key in keys]


def resolve_class_names(
    class_labels: Sequence[str], source_names: Mapping[str, str], names_file: str = ""
) -> tuple[str, ...]:
    """Names each label from `names_file`, which is `data.classes`, else from `source_names`."""
    if not names_file:
        return tuple(source_names.get(label, label) for label in class_labels)
    table = name_tables.read_names_file(names_file)
    if not _names_all_labels(table, class_labels):
        raise UserError(
            f"{names_file} names classes {min(table.class_names, key=int)} to "
            f"{max(table.class_names, key=int)} ({len(table.class_names)} names), but the data has "
            f"{len(class_labels)} classes: {manifest.format_names(class_labels)}. "
            'Give one name a line from class 0, or an "id,name" row for each class.'
        )
    classes = tuple(table.class_names[label] for label in class_labels)
    if repeated_names := name_tables.find_repeated_names(classes):
        raise UserError(f"{names_file} gives two classes the name {repeated_names[0]!r}.")
    return classes


def assign_class_names(result: SourceManifest, tables: Mapping[str, Annotations]) -> list[str]:
    """Sets `result.class_names`, and returns the keys of the `tables` that it accounts for."""
    labels = result.labels
    names_by_table = {
        name: table.class_names
        for name, table in tables.items()
        if _names_all_labels(table, labels)
    }
    has_gtsrb_labels = result.gtsrb_layout and labels == gtsrb_evidence.NAMES_BY_LABEL.keys()
    table_names = manifest.format_names(list(names_by_table))
    if any(map(gtsrb_evidence.has_gtsrb_names, names_by_table.values())) or (
        has_gtsrb_labels and gtsrb_evidence.has_gtsrb_images(result)
    ):
        result.class_names = gtsrb_evidence.NAMES_BY_LABEL
        if names_by_table:
            result.notes.append(f"GTSRB's class names replace those in {table_names}.")
    elif len({tuple(names[label] for label in labels) for names in names_by_table.values()}) > 1:
        result.notes.append(
            f"The classes keep their numbers, because {table_names} name them differently. "
            "Choose one with data.classes."
        )
    elif names_by_table:
        names = next(iter(names_by_table.values()))
        repeated_names = set(name_tables.find_repeated_names([names[label] for label in labels]))
        result.class_names = {
            label: f"{names[label]} [{label}]" if names[label] in repeated_names else names[label]
            for label in sorted(labels)
        }
        result.format_name += f" with class names from {table_names}"
    elif has_gtsrb_labels:
        result.notes.append(
            "The classes 0 to 42 keep their numbers, because their colors are not those of "
            "GTSRB's classes. Name them with data.classes."
        )
    return list(names_by_table)


def describe_similar_labels(labels: Collection[str]) -> list[str]:
    """One error for each class that is spelled in several ways, such as "Stop" and "Stop."."""
    spellings_by_key = collections.defaultdict[str, dict](dict)
    for label in sorted(labels):
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".,;:")
        # Between digits, separators distinguish catalogue numbers.
        key = re.sub(r"(?<=\D)[ _-]+(?=\D)", "", key)
        spellings_by_key[key][normalize_name(label)] = repr(label)
    return [
        f"The labels {' and '.join(spellings.values())} look like one class. Use one spelling, "
        "or names that differ in more than punctuation."
        for spellings in spellings_by_key.values()
        if len(spellings) > 1
    ]


def _names_all_labels(table: Annotations, labels: Collection[str]) -> bool:
    # In a list without ids, a title line would shift every name and leave the last one unused.
    is_aligned = table.has_class_ids or str(len(table.class_names) - 1) in labels
    return bool(labels) and is_aligned and all(label in table.class_names for label in labels)
