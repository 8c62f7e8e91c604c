"""A real vLLM for a CPU, which build.sh installs, and the variables that tests give it."""

# Without these, vLLM reports its usage, and probes an outside address to learn its own.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# The GPU's model runner, in Triton's interpreter. Tests otherwise get the CPU's faster one.
GPU_RUNNER = {"MEGATRON_RL_RIG_RUNNER": "gpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
# Stock vLLM on a CPU does not repack experts after an update of their weights.
STOCK_EXPERTS = {"MEGATRON_RL_RIG_STOCK_EXPERTS": "1"}
