# lorafit with vLLM on CUDA 13, at the versions in constraints.txt.
#
#   docker build -t lorafit .
#   docker run --gpus all --ipc host --user "$(id -u)" -v "$PWD:/work" lorafit grpo grpo-qwen3-0.6b-gsm8k

# The devel image, because Triton and vLLM compile kernels when they first run.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Ubuntu keeps only the newest build of a package, so a pinned one would soon be gone.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV VIRTUAL_ENV=/opt/lorafit PATH=/opt/lorafit/bin:$PATH UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
WORKDIR /src

# Dependencies first, so that a change to lorafit does not install them again.
COPY pyproject.toml constraints.txt ./
# hadolint ignore=DL3013
RUN python3 -m venv "$VIRTUAL_ENV" \
    && pip install --no-cache-dir --constraint constraints.txt uv \
    && uv pip install --constraint constraints.txt --requirements pyproject.toml \
        --extra vllm --extra gguf --extra qlora --extra server --extra tensorboard --extra wandb

# What `vllm download-kernels` runs; that command itself fails without a GPU, which a build does not have. Without these
# kernels, vLLM would fetch or compile them each time it starts on Hopper and later cards.
RUN python -m flashinfer download-kernels

COPY . .
RUN uv pip install --no-deps .

# Downloads and compiled kernels go under the mounted folder, so they outlive the container, whichever user runs it.
ENV HOME=/work USER=lorafit
WORKDIR /work
RUN chown 1000 /work
USER 1000
ENTRYPOINT ["lorafit"]
CMD ["--help"]
