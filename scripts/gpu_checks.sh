#!/usr/bin/env bash
# The GPU tests and benchmarks, most valuable first. Each step has a time limit, and a failure does not stop the others.
# Usage: gpu_checks.sh DATA [OUT [AUTHORS]]. DATA has train/ and val/; AUTHORS has clones of Jongchan/attention-module
# and landskape-ai/triplet-attention. STEPS is a regular expression that selects steps. Needs: pip install -e ".[test]"
set -uo pipefail
data=${1:?Usage: gpu_checks.sh DATA [OUT [AUTHORS]]} out=${2:-runs/gpu} authors=${3:-} failures=()
python -c "import torch; print(torch.cuda.get_device_name())" || exit 1
mkdir -p "$out"

run_step() {
    local name=$1
    [[ $name =~ ${STEPS:-.} ]] || return 0
    echo "== $name"
    timeout --kill-after 5 110 "${@:2}" 2>&1 | tee "$out/$name.txt" || failures+=("$name")
}

steps=(python scripts/benchmark_peers.py --task training --rounds 3)
finetunes=(python scripts/benchmark_finetune.py "$data" --parent resnet50.a1_in1k --seeds 1)
tests=(python -m pytest -q -n 8 --continue-on-collection-errors)

run_step check-backends python -m zoo benchmark --models dca_se_resnet50 --tasks training --batch-sizes 32 --seconds 1
run_step test-graphs "${tests[@]}" tests/training/test_cuda_graphs.py -k "cuda and not cpu"
run_step step-se "${steps[@]}" --batch-size 128 --variants se dca_se --only timm zoo zoo-graphs zoo-triton-graphs
# This fills Inductor's cache for the steps that compare with it.
run_step compile-timm "${steps[@]}" --batch-size 128 --only timm timm-compiled
for variant in se dca_se cbam dca_cbam triplet dca_triplet; do
    run_step "target-$variant" "${steps[@]}" --batch-size 128 --variants "$variant" ${authors:+--authors "$authors"} \
        --only timm-compiled zoo zoo-graphs zoo-triton-graphs ${authors:+authors}
done
run_step finetune "${finetunes[@]}" --only timm default
run_step finetune-graphs "${finetunes[@]}" --only graphs triton-graphs
run_step test-cuda "${tests[@]}" -k cuda --ignore tests/training/test_cuda_graphs.py
for variant in dca_cbam dca_triplet; do
    run_step "check-$variant" python -m zoo benchmark --models "${variant}_resnet50" --tasks training --batch-sizes 32 \
        --seconds 1
done
run_step inference python scripts/benchmark_peers.py --batch-size 256 --variants dca_se --only timm zoo peer

echo "Failed or timed out: ${failures[*]:-none}"
((${#failures[@]} == 0))
