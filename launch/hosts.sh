#!/usr/bin/env bash
# One host's part of a run across several. Run it on each, in any order, with the same secret.
#   PEERFL_SECRET=... launch/hosts.sh FIRST_HOST HOSTS INDEX NODES_PER_HOST [CONFIG.yaml] [options]
# FIRST_HOST is the address of the host whose INDEX is 0.
set -euo pipefail
if (($# < 4)); then
  echo "usage: $0 FIRST_HOST HOSTS INDEX NODES_PER_HOST [CONFIG.yaml] [options]" >&2
  exit 2
fi
export PEERFL_PORT=${PEERFL_PORT:-29400}
exec torchrun --master-addr "$1" --master-port "${MASTER_PORT:-29500}" \
  --nnodes "$2" --node-rank "$3" --nproc_per_node "$4" -m -- peerfl node "${@:5}"
