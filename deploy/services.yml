# What the compose files in the root of the repository build on.
x-confined: &confined
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s

services:
  coordinator:
    <<: *confined
    build: {context: .., dockerfile: deploy/Dockerfile, target: coordinator}
  site:
    <<: *confined
    build: {context: .., dockerfile: deploy/Dockerfile, target: site}
    restart: unless-stopped
