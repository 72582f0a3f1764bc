"""Builds a manifest from files that contain both images and labels."""

from collections.abc import Sequence

from tsr_jax import signs
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.manifest import SourceManifest
from tsr_jax.data.readers import annotations, parquet, pickles
from tsr_jax.errors import UserError

_READERS = {".parquet": parquet, ".p": pickles, ".pkl": pickles, ".pickle": pickles}


def find_containers(files: Sequence[SourceFile], *, has_images: bool) -> dict[SourceFile, str]:
    """Maps each container to its split. Without split names or other images, all are train."""
    containers = [file for file in files if file.extension in _READERS]
    splits = {
        file: split for file in containers if (split := manifest.find_split_in_path(file.name))
    }
    return splits if splits or has_images else dict.fromkeys(containers, "train")


def read_manifest(splits_by_file: dict[SourceFile, str]) -> SourceManifest:
    format_names = {"parquet" if f.extension == ".parquet" else "pickle" for f in splits_by_file}
    result = SourceManifest(format_name=" and ".join(sorted(format_names)), gtsrb_layout=True)
    for file, split in splits_by_file.items():
        records = []
        for index, (content, cells) in enumerate(_READERS[file.extension].iter_examples(file)):
            name = f"{file.name}#{index:07}"
            try:
                records.append(annotations.create_record(name, content, cells, split))
            except UserError as error:
                result.problems.append(f"{name}: {error}.")
        # Hugging Face withholds the labels of a test split by setting all to -1.
        if split == "test" and all(record.label == str(signs.NO_CLASS) for record in records):
            result.notes.append(f"{file.name} is not used: it has no labels.")
        else:
            result.records += records
    return result
