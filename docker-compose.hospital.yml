# One hospital. It enrols and connects, but offers and computes nothing until someone adds a folder and approves.
# docs/guides/hospital-it.md has the steps.
name: wardround-hospital

services:
  site:
    extends: {file: deploy/services.yml, service: site}
    environment:
      WARDROUND_INVITATION: ${WARDROUND_INVITATION:-}
      HTTPS_PROXY: ${HTTPS_PROXY:-}
      WARDROUND_PROXY_CA_FILE: ${WARDROUND_PROXY_CA_FILE:+/proxy-ca.pem}
    # A group that may read the folder, since the container's own user is unknown to this machine.
    group_add: ["${WARDROUND_DATA_GROUP:-10001}"]
    volumes:
      - state:/state
      - type: bind
        source: ${WARDROUND_DATA:?name the labelled folder in .env}
        target: /data
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${WARDROUND_PROXY_CA_FILE:-/dev/null}
        target: /proxy-ca.pem
        read_only: true
        bind: {create_host_path: false}

volumes:
  state:
