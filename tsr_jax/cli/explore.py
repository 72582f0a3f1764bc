"""Reports on a data set: its classes, sizes and brightness, its duplicates and its leaks.

tsr explore [--data=gtsrb|drawn|PATH] [--out=DIR]
tsr explore --templates=DIR|ZIP [--out=DIR]      shows examples that are rendered from them
"""

from absl import flags

from tsr_jax.cli import command
from tsr_jax.errors import UserError


def main(arguments: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_string("data", "gtsrb", "gtsrb (default), drawn, a directory or a zip.", values)
    flags.DEFINE_string("templates", None, "One PNG or SVG for each class.", values)
    flags.DEFINE_string("out", None, "The output directory. Default: explore-DATA.", values)
    command.parse_flags(values, arguments, __doc__)
    if values.templates and values["data"].present:
        raise UserError("Give --data or --templates, not both.")

    from tsr_jax import runtime
    from tsr_jax.explore import explore, explore_templates

    runtime.configure_process()
    if values.templates:
        findings, report_path = explore_templates(values.templates, values.out)
    else:
        findings, report_path = explore(values.data, values.out)
    print(*map(command.escape_control_characters, [*findings, f"Report: {report_path}"]), sep="\n")
