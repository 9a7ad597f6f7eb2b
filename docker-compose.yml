# A demo network with a container for each node: `docker compose up`.
# The report lands in compose-runs/demo/report.html. For another run, set RUN_ID.

x-image: &image
  image: peerfl
  pull_policy: never
  volumes:
    - ./compose-runs:/runs

x-node: &node
  <<: *image
  init: true
  cap_drop: [ALL]
  networks: [members]
  environment:
    PEERFL_SECRET: ${PEERFL_SECRET:-}
  depends_on:
    prepare:
      condition: service_completed_successfully

services:
  # Builds the image. Docker makes the mounted folder as root, and the nodes are not root.
  prepare:
    <<: *image
    build: .
    user: root
    network_mode: none
    command: chown 1000 /runs

  node0:
    <<: *node
    command: peerfl node launch/compose/config.yaml --rank 0 --out /runs/${RUN_ID:-demo}
  node1:
    <<: *node
    command: peerfl node launch/compose/config.yaml --rank 1 --out /runs/${RUN_ID:-demo}
  node2:
    <<: *node
    command: peerfl node launch/compose/config.yaml --rank 2 --out /runs/${RUN_ID:-demo}
  node3:
    <<: *node
    command: peerfl node launch/compose/config.yaml --rank 3 --out /runs/${RUN_ID:-demo}
  node4:
    <<: *node
    command: peerfl node launch/compose/config.yaml --rank 4 --out /runs/${RUN_ID:-demo}
  node5:
    <<: *node
    command: peerfl node launch/compose/config.yaml --rank 5 --out /runs/${RUN_ID:-demo}

networks:
  members:
    internal: true
