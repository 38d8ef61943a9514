#!/bin/sh
# Outside the checkout, install a wheel built from the sdist, then the last commit by git URL, and use each.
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
grep -q "Speed up data loading" report.html
if [ -d "$root/.git" ]; then
  venv/bin/python -m pip install --quiet --force-reinstall --no-deps "git+file://$root"
  venv/bin/nsys-diagnose batch simulated-data-stall.sqlite -o audit
  grep -q "Speed up data loading" audit/index.html
fi
