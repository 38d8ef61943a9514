#!/bin/sh
# Build a wheel from the sdist, install it alone outside the checkout, and have it do its main job.
set -eu
root=$(pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${PYTHON:-python3}" -m build --outdir "$scratch/dist" >/dev/null
"${PYTHON:-python3}" -m venv "$scratch/venv"
cp sample_traces/simulated-data-stall.sqlite "$scratch"
cd "$scratch"
venv/bin/python -m pip install --quiet --constraint "$root/constraints.txt" dist/*.whl
venv/bin/nsys-diagnose simulated-data-stall.sqlite -o report.html
grep -q "Feed the GPU in time" report.html
