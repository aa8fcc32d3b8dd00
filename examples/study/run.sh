#!/bin/sh
# Runs the study into runs/study, and writes its table and its figure there.
# Arguments go to the sweep, as in: run.sh --rerun "Wary (ours)"
set -e
auxfed sweep "$(dirname "$0")/study.yaml" --out runs/study "$@"
auxfed report runs/study --out runs/study/table.tex --out runs/study/table.md --out runs/study/curves.pdf
cat runs/study/table.md
