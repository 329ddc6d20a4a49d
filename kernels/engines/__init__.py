"""Templates that run the Triton kernels of an installed vLLM or SGLang, for `tuner search --model ... --engine`."""
