"""Reads parquet files with embedded images, as Hugging Face distributes them."""

import json
from collections.abc import Iterator

from tsr_jax import signs
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers import columns, gtsrb_evidence
from tsr_jax.errors import UserError

_BATCH_SIZE = 1024


def iter_examples(file: SourceFile) -> Iterator[tuple[bytes, dict[str, str]]]:
    """Yields each row's encoded image and its cells by column role."""
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(file.read()))
        schema = table.schema_arrow
        image_columns = [
            field.name
            for field in schema
            if pyarrow.types.is_binary(field.type)
            or (pyarrow.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
        ]
        image_columns = ["image"] if "image" in image_columns else image_columns
        roles = columns.find_columns(schema.names)
        if len(image_columns) != 1 or "label" not in roles:
            raise UserError(
                f"{file.name} needs one column of image bytes and a label column. "
                f"Its columns are {manifest.format_names(schema.names)}."
            )
        roles |= columns.find_box_columns(schema.names, file.name)
        names_by_role = {role: schema.names[i] for role, (i, *_) in roles.items() if role != "file"}
        label_names = _get_label_names(schema.metadata or {}, names_by_role["label"])
        column_names = [*image_columns, *names_by_role.values()]
        for batch in table.iter_batches(_BATCH_SIZE, columns=column_names):
            for row in batch.to_pylist():
                image = row[image_columns[0]]
                cells = {
                    role: "" if row[name] is None else str(row[name])
                    for role, name in names_by_role.items()
                }
                if label_names and cells["label"] not in ("", str(signs.NO_CLASS)):
                    cells["label"] = label_names[cells["label"]]
                yield (image["bytes"] if isinstance(image, dict) else image) or b"", cells
    except KeyError as error:
        raise UserError(f"{file.name} has the label {error}, which has no name.") from None
    except (pyarrow.ArrowException, OSError, TypeError, ValueError) as error:
        raise UserError(f"{file.name} is not a valid parquet file ({error}).") from None


def _get_label_names(metadata: dict[bytes, bytes], label_column: str) -> dict[str, str]:
    """The names of a ClassLabel by index. GTSRB's classes keep their ids, whatever their names."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = features.get(label_column, {}).get("names") or []
    names_by_index = {str(index): str(name) for index, name in enumerate(names)}
    return {} if gtsrb_evidence.has_gtsrb_names(names_by_index) else names_by_index
