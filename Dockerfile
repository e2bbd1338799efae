# docker build --tag batchd .
# docker build --tag batchd:cuda --build-arg FLAVOR=cuda .
ARG FLAVOR=cpu
ARG CUDA_VERSION=13.0.1

FROM rust:1.100-bookworm AS daemon
WORKDIR /source
COPY . .
RUN cargo install --locked --path runtime/daemon --root /installed

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS gpu-processor
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY --from=daemon /usr/local/rustup /usr/local/rustup
COPY --from=daemon /usr/local/cargo /usr/local/cargo
WORKDIR /source
COPY . .
RUN CUDA_COMPUTE_CAP=80 cargo install --locked --path runtime/processor --features cuda --root /installed

FROM debian:bookworm-slim AS base-cpu

FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS base-cuda
COPY --from=gpu-processor /installed/bin/batchd-cuda /usr/local/bin/

FROM base-${FLAVOR}
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --home-dir /var/cache/batchd batchd \
 && install --directory --owner batchd --group batchd /var/lib/batchd /var/cache/batchd
COPY --from=daemon /installed/bin/batchd /usr/local/bin/
USER 10001:10001
# At this address it refuses to start without a key.
ENV BATCHD_LISTEN=0.0.0.0:8080 BATCHD_STATE_DIR=/var/lib/batchd/store HF_HOME=/var/cache/batchd/huggingface
VOLUME /var/lib/batchd
EXPOSE 8080
# tini reaps the processes that a killed function leaves behind.
ENTRYPOINT ["tini", "--", "batchd"]
CMD ["serve"]
