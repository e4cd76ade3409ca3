#!/bin/sh
# Tunes the other operators and types, and times them against their peers. A stopped run resumes.
# Usage: operators.sh TILEWRIGHT FOLDER
set -eu
tilewright=$1 folder=$2
common="--threads 1 --db $folder/tuning.db"

for suite in resnet50 depthwise softmax layernorm attention; do
  "$tilewright" tune "suite:$suite" --trials 24 $common >/dev/null
  "$tilewright" bench "suite:$suite" $common --plot "$folder/$suite-1.png" | tee "$folder/$suite-1.txt"
done
"$(dirname "$tilewright")/python" "$(dirname "$0")/narrow_types.py" "$folder/tuning.db" | tee "$folder/types-1.txt"
