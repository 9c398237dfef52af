# Both images. From the root of the repository:
#   docker build --file deploy/Dockerfile --target site --tag wardround-site .
# `--build-arg TORCH=cu130` makes the CUDA variant: PyTorch brings its own CUDA libraries, so the base is the same.

# Any Debian with `python` 3.11 and its venv module.
ARG BASE=python:3.11-slim-bookworm

FROM $BASE AS build
WORKDIR /source
COPY constraints.txt ./
ENV PATH=/opt/tools/bin:$PATH UV_CONSTRAINT=constraints.txt UV_NO_CACHE=1
ARG TORCH=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/$TORCH
RUN python -m venv /opt/tools \
    && /opt/tools/bin/pip install --no-cache-dir --constraint constraints.txt uv \
    && python -m venv --without-pip /opt/venv \
    && uv pip install --python /opt/venv --no-deps --default-index "$TORCH_INDEX" torch
COPY pyproject.toml README.md LICENSE deploy/shrink.sh ./
COPY shared/wardround shared/wardround
COPY client client
COPY server server
COPY cli cli
# The images are read-only, so bytecode that is missing now would be compiled again at every start.
RUN uv pip install --python /opt/venv '.[postgres]' \
    && sh shrink.sh /opt/venv \
    && python -m compileall -qq -j 0 -x 'py312_' /opt/venv/lib

FROM build AS backbone
ARG BACKBONE=timm/vit_base_patch16_224.augreg_in21k
RUN /opt/venv/bin/python -c \
        'import sys; from wardround.model.vit.backbone import backbone_files; print(*backbone_files(sys.argv[1]))' \
        "$BACKBONE" | xargs install -D --mode 0644 --target-directory /opt/backbone

FROM $BASE AS runtime
# A new volume takes the owner and mode of the folder that it covers.
RUN useradd --uid 10001 --user-group --home-dir /tmp wardround \
    && install --directory --owner wardround --group wardround --mode 0700 /state /demo /invitations
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
VOLUME /state

FROM runtime AS coordinator
COPY --from=backbone /opt/backbone /opt/backbone
COPY deploy/ready.py /opt/deploy/ready.py
ENV WARDROUND_STATE=/state WARDROUND_BACKBONE=/opt/backbone
EXPOSE 8443
HEALTHCHECK --interval=10s --timeout=10s --start-period=2m CMD ["python", "/opt/deploy/ready.py"]
CMD ["wardround", "serve", "--host", "0.0.0.0", "--port", "8443"]

# It has no backbone, since a site fetches its studies' from the coordinator.
FROM runtime AS site
ENV WARDROUND_SITE_STATE=/state
HEALTHCHECK --interval=30s --timeout=10s --start-period=10m CMD ["wardround", "site", "status", "--check"]
CMD ["wardround", "site", "run"]
