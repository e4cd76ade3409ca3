#!/bin/sh
# Tunes every suite and times it against BLAS. A stopped run resumes, and a finished one only re-times.
# Usage: against_blas.sh TILEWRIGHT FOLDER
set -eu
tilewright=$1 folder=$2
unseen=$(dirname "$0")/unseen.txt

measure() {
  threads=$1 trials=$2
  shift 2
  "$tilewright" tune "$@" --threads "$threads" --trials "$trials" --db "$folder/tuning.db" >/dev/null
  for source in "$@"; do
    name=$(basename "${source#suite:}" .txt)-$threads
    "$tilewright" bench "$source" --threads "$threads" --db "$folder/tuning.db" --plot "$folder/$name.png" |
      tee "$folder/$name.txt"
  done
}

measure 1 128 suite:small
for threads in 1 2; do
  measure "$threads" 48 suite:paper suite:paper-layers suite:skinny suite:odd "$unseen"
done
