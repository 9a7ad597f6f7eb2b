#!/usr/bin/env bash
# A cluster on this machine under plain torchrun, listening on loopback only.
#   launch/local.sh NODES [CONFIG.yaml] [options]
set -euo pipefail
nodes=${1:?usage: launch/local.sh NODES [CONFIG.yaml] [options]}
shift

# torchrun's own store would listen on every interface, so the nodes get a peer list instead.
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
for ((rank = 0; rank < nodes; rank++)); do
  echo "127.0.0.1:$((${PEERFL_PORT:-29400} + rank))"
done >"$folder/peers.txt"

TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --nnodes 1 --nproc_per_node "$nodes" \
  --rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint "$folder/rendezvous" \
  --local-addr 127.0.0.1 \
  -m -- peerfl node --peers "$folder/peers.txt" --run-id "$(date +%Y%m%d-%H%M%S)-$$" "$@"
