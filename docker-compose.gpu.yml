# The demo's sites on an NVIDIA GPU:
#   docker compose --file docker-compose.yml --file docker-compose.gpu.yml up --build
services:
  north: &gpu
    build:
      args: {TORCH: cu130}
    gpus: all
  east: *gpu
