# The `sites` profile of docker-compose.yml: three members, each with a key of its own.
members: members.yaml
model: mlp
threads: 1
timeout: 60
restarts: 2
