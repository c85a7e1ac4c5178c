"""vLLM as a Sampler, over HTTP."""
