# A whole study on synthetic MRI: PostgreSQL, the coordinator, and two sites that enrol themselves.
#   docker compose up --build
name: wardround-demo

services:
  # It has no network and so needs no password: only the coordinator mounts its socket.
  database:
    image: postgres:15-bookworm
    network_mode: none
    environment:
      POSTGRES_USER: wardround
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes:
      - database:/var/lib/postgresql/data
      - database-socket:/var/run/postgresql
    healthcheck:
      # Over TCP, because a first start answers on the socket while it is still setting up.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, wardround]
      interval: 5s
      start_period: 1m
    restart: unless-stopped

  coordinator:
    extends: {file: deploy/services.yml, service: coordinator}
    environment:
      WARDROUND_PUBLIC_URL: https://coordinator:8443
      WARDROUND_DATABASE_URL: postgresql://wardround@/wardround?host=/run/postgresql
    volumes:
      - coordinator:/state
      - database-socket:/run/postgresql
    ports: ["127.0.0.1:8443:8443"]
    depends_on:
      database: {condition: service_healthy}
    restart: unless-stopped

  # Writes the phantoms, creates the study, and leaves each site its invitation.
  setup:
    extends: {file: deploy/services.yml, service: coordinator}
    command: [sh, /scripts/setup.sh, /demo, /invitations]
    environment:
      WARDROUND_URL: https://coordinator:8443
    volumes:
      - ./deploy/demo:/scripts:ro
      - coordinator:/state:ro
      - phantoms:/demo
      - invitations:/invitations
    healthcheck: {disable: true}
    depends_on:
      coordinator: {condition: service_healthy}

  north:
    extends: {file: deploy/services.yml, service: site}
    command: [sh, /scripts/site.sh, /demo/1-north, /invitations/north]
    volumes:
      - ./deploy/demo:/scripts:ro
      - north:/state
      - phantoms:/demo:ro
      - invitations:/invitations:ro
    depends_on:
      setup: {condition: service_completed_successfully}

  east:
    extends: {file: deploy/services.yml, service: site}
    command: [sh, /scripts/site.sh, /demo/2-east, /invitations/east]
    volumes:
      - ./deploy/demo:/scripts:ro
      - east:/state
      - phantoms:/demo:ro
      - invitations:/invitations:ro
    depends_on:
      setup: {condition: service_completed_successfully}

  # Runs one round for each site, and prints the results.
  rounds:
    extends: {file: deploy/services.yml, service: coordinator}
    command: [sh, /scripts/rounds.sh]
    environment:
      WARDROUND_URL: https://coordinator:8443
    volumes:
      - ./deploy/demo:/scripts:ro
      - coordinator:/state:ro
    healthcheck: {disable: true}
    depends_on:
      north: {condition: service_healthy}
      east: {condition: service_healthy}

volumes:
  coordinator:
  database:
  database-socket:
  east:
  invitations:
  north:
  phantoms:
