FROM python:3.11-slim

# The CPU build of torch is a tenth of the size. For GPUs, pass PyTorch's CUDA index instead.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /opt/peerfl
COPY constraints.txt .
RUN pip install --no-cache-dir --constraint constraints.txt --extra-index-url "$TORCH_INDEX" torch
COPY setup.cfg pyproject.toml README.md LICENSE ./
COPY peerfl peerfl
RUN pip install --no-cache-dir --constraint constraints.txt . \
    && useradd --create-home --uid 1000 peerfl
COPY launch/compose launch/compose

USER peerfl
CMD ["peerfl", "--help"]
