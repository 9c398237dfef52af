# Both images. From the root of the repository:
#   docker build --file deploy/Dockerfile --target site --tag wardround-site .
# `--build-arg TORCH=cu130` makes the CUDA variant: PyTorch brings its own CUDA libraries, so the base is the same.

FROM python:3.11-slim-bookworm AS build
ARG TORCH=cpu
WORKDIR /source
COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt uv
COPY pyproject.toml README.md LICENSE ./
COPY shared/wardround shared/wardround
COPY client client
COPY server server
COPY cli cli
RUN uv venv /opt/venv \
    && uv pip install --python /opt/venv --no-cache --compile-bytecode --torch-backend "$TORCH" \
        --constraint constraints.txt '.[postgres]'
ARG BACKBONE=timm/vit_base_patch16_224.augreg_in21k
RUN /opt/venv/bin/python -c \
        'import sys; from wardround.model.vit.backbone import backbone_files; print(*backbone_files(sys.argv[1]))' \
        "$BACKBONE" | xargs install -D --mode 0644 --target-directory /opt/backbone

FROM python:3.11-slim-bookworm AS runtime
# A new volume takes the owner and mode of the folder that it covers.
RUN useradd --uid 10001 --user-group --home-dir /tmp wardround \
    && install --directory --owner wardround --group wardround --mode 0700 /state /demo /invitations
COPY --from=build /opt/backbone /opt/backbone
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH WARDROUND_BACKBONE=/opt/backbone HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
VOLUME /state

FROM runtime AS coordinator
COPY deploy/ready.py /opt/deploy/ready.py
ENV WARDROUND_STATE=/state
EXPOSE 8443
HEALTHCHECK --interval=10s --timeout=10s --start-period=2m CMD ["python", "/opt/deploy/ready.py"]
CMD ["wardround", "serve", "--host", "0.0.0.0", "--port", "8443"]

FROM runtime AS site
ENV WARDROUND_SITE_STATE=/state
HEALTHCHECK --interval=30s --timeout=10s --start-period=10m CMD ["wardround", "site", "status", "--check"]
CMD ["wardround", "site", "run"]
