"""`--epsilon`: differential privacy for all that leaves a site. It needs Opacus."""
