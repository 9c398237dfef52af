# The hospital's site on an NVIDIA GPU. In .env:
#   COMPOSE_FILE=docker-compose.hospital.yml:docker-compose.hospital-gpu.yml
services:
  site:
    build:
      args: {TORCH: cu130}
    gpus: all
