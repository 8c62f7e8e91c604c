#!/usr/bin/env bash
# Tests and measures one GPU, with random weights, and prints tables for docs/performance.md.
# It downloads nothing, and needs the package's dependencies, pytest, pytest-xdist and hypothesis.
#
#   launch/gpu_report.sh [--rehearse] [PART...]
#
# Without a part it runs guarantees, kernels, decoding, training, rollouts, vllm and runs, the most
# telling first. Each has a limit in minutes, below. A failure does not keep the later ones from
# running.
# --rehearse takes a tiny model, has no limits, and only lists the tests of `runs`.
set -uo pipefail
cd "$(dirname "$0")/.." || exit 1

declare -A minutes=([guarantees]=5 [kernels]=4 [decoding]=3 [training]=7 [rollouts]=3 [vllm]=10 [runs]=60)
rehearsal=() listing=() beside=(--shape Qwen3-1.7B --prompts 32 --tokens 256)
if [ "${1:-}" = --rehearse ]; then
  rehearsal=(--rehearse) listing=(--collect-only -qq)
  beside=(--shape tiny --prompts 1 --tokens 2 --steps 1)
  shift
fi
parts=("$@")
[ $# -gt 0 ] || parts=(guarantees kernels decoding training rollouts vllm runs)
for part in "${parts[@]}"; do
  if [ -z "${minutes[$part]:-}" ]; then
    echo "error: there is no part '$part'; use ${!minutes[*]}" >&2
    exit 2
  fi
done

visible=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES=${visible%%,*} HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
if ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "error: torch sees no GPU" >&2
  exit 1
fi
python -m megatron_rl doctor

# Most of a test's time is a rank starting, so several share the GPU. Each result is printed as it
# comes, since a part may be stopped.
pytest=(python -m pytest -v --tb=short --require-gpu -n "$(($(nproc) < 8 ? $(nproc) : 8))")
# A dense model, one with windows, sinks and experts, a latent one and a hybrid.
kinds='qwen3-one or qwen3-cuda or gpt_oss or deepseek_v3 or qwen3_next'
status=0
for part in "${parts[@]}"; do
  case $part in
    guarantees)
      command=("${pytest[@]}" -m gpu -k "($kinds) and not ranks")
      command+=(tests/run/test_on_a_gpu.py tests/engine/test_invariance.py)
      ;;
    kernels) command=("${pytest[@]}" -m 'triton and not gpu' -k 'not compile and not selector' tests/ops) ;;
    runs) command=("${pytest[@]}" -m gpu "${listing[@]}" tests/{ops,engine,backends,checkpoint,run,families,adapters,rollout,runtime,episodes,critic}) ;;
    vllm)
      command=(python -m benchmarks.beside_vllm --random-weights "${beside[@]}")
      if ! python -c 'import sys, importlib.util as u; sys.exit(not u.find_spec("vllm"))'; then
        command=(echo "Skipped, since vLLM is not installed.")
      fi
      ;;
    *) command=(python -m benchmarks.gpu "$part" "${rehearsal[@]}") ;;
  esac
  printf '\n## %s\n\n' "$part"
  limit=$((${#rehearsal[@]} ? 0 : minutes[$part]))
  if ! timeout --signal INT --kill-after 10 "${limit}m" "${command[@]}"; then
    echo "error: the part '$part' failed, or ran out of time" >&2
    status=1
  fi
done
exit $status
