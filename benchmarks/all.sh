#!/bin/sh
# Makes benchmarks/results.csv, on one core, in about half an hour.
# Usage: benchmarks/all.sh DIRECTORY, where DIRECTORY holds the public tables that docs/benchmarks.md lists.
set -e
data=$1 here=$(dirname "$0")
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE  # these would hold back the peers
export OMP_NUM_THREADS=1
run() { python "$here/run.py" --output "$here/results.csv" --splits 1 "$@"; }

rm -f "$here/results.csv"
run borehole:100 hartmann6:200 piston:300 "$data/socialcare_abm_400.csv" "$data/energy.csv" "$data/concrete.csv" \
    --models GP libKriging "scikit-learn GP" GPyTorch BoTorch "SMT kriging"
run "$data/ato.csv" "$data/power_plant.csv" "$data/grid_stability.csv" fertility borehole:10732 hartmann6:20000 \
    --models ClusteredGP GPBoost "k-means + scikit-learn GPs"
run "$data/kin40k.csv" --models ClusteredGP "k-means + scikit-learn GPs"
run piston:300 "$data/socialcare_abm_400.csv" "$data/power_plant.csv" \
    --models IDW RBFN SGRBF "SMT IDW" RBFInterpolator "gradient boosting"
