# docker build -t twostroke .                               for CPUs
# docker build -t twostroke --build-arg DEVICE=cuda .       for NVIDIA GPUs; the torch wheel brings CUDA
FROM python:3.12-slim

ARG DEVICE=cpu
RUN case "$DEVICE" in cpu | cuda) ;; *) echo "DEVICE must be cpu or cuda, not $DEVICE" >&2; exit 2 ;; esac

# Triton compiles its launchers with gcc, and Numba's threads need OpenMP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && if [ "$DEVICE" = cuda ]; then apt-get install -y --no-install-recommends gcc libc6-dev; fi \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1

# torch gets a layer of its own, which a change of the source leaves alone.
COPY scripts/install-torch.sh /usr/local/bin/
RUN if [ "$DEVICE" = cuda ]; then pip install 'torch>=2.11'; else install-torch.sh "$(command -v python)"; fi

RUN --mount=type=bind,target=/source,rw pip install /source

RUN useradd --create-home --uid 1000 twostroke && chmod 755 /home/twostroke \
    && install -d -o twostroke -g twostroke /home/twostroke/.cache
# A number, since Kubernetes' runAsNonRoot refuses a name.
USER 1000:1000
WORKDIR /home/twostroke
# Models and compiled kernels. Another user, as from `--user`, would get / for a home; Triton's default is ~/.triton.
ENV HOME=/home/twostroke TRITON_CACHE_DIR=/home/twostroke/.cache/triton
VOLUME /home/twostroke/.cache

EXPOSE 8000
ENTRYPOINT ["twostroke"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
