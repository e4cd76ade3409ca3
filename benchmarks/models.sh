#!/bin/sh
# Tunes whole models, and times them against ONNX Runtime. A finished run only re-times.
# Usage: models.sh TILEWRIGHT FOLDER
set -eu
tilewright=$1 folder=$2
python=$(dirname "$tilewright")/python
"$python" "$(dirname "$0")/networks.py" "$folder"

measure() {
  name=$1 time=$2 model=$folder/$3.onnx
  shift 3
  set -- "$model" "$@" --threads "$threads" --db "$folder/tuning.db"
  if [ "$time" != none ] && [ ! -e "$folder/$name-$threads.txt" ]; then "$tilewright" tune "$@" --time "$time" >/dev/null; fi
  "$tilewright" bench "$@" | tee "$folder/$name-$threads.txt"
}

for threads in 1 2; do
  measure minilm-128 40s minilm --shape input_ids=1x128
  measure minilm-16 40s minilm --shape input_ids=1x16
  measure resnet18 60s resnet18
  measure mobilenet 60s mobilenet_v2
  measure mlp 15s mlp
done
measure distilgpt2 none distilgpt2
measure vit none vit
"$python" "$(dirname "$0")/compiling.py" "$folder/minilm.onnx" "$folder/tuning.db"
