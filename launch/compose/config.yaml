# The network of docker-compose.yml: six nodes, of which two send noise.
peers: peers.txt
attack: gaussian
byzantine: 0.34
threads: 1
timeout: 60
restarts: 2
# Only the nodes are on their network. PEERFL_SECRET is used all the same if it is set.
insecure: true
