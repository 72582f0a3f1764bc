#!/usr/bin/env bash
# Runs the study, and prints its LaTeX table. More flags go to `tsr sweep`.
#   ./run.sh WORKDIR [--config.data.source=PATH] [--seeds=N]
set -euo pipefail
workdir=$1
shift
directory=$(dirname "$0")
tsr sweep --grid=config="$directory/baseline_config.py,$directory/transformer_config.py" \
  --seeds=3 --stress --workdir="$workdir" "$@"
cat "$workdir/table.tex"
