# The network of docker-compose.yml: six nodes, of which two send noise.
peers: peers.txt
attack: gaussian
byzantine: 0.34
threads: 1
timeout: 60
restarts: 2
# Only the nodes are on their network, so its links are plain. On a shared one, remove this line
# and set PEERFL_SECRET.
insecure: true
