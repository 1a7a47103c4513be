"""AMD's CDNA and RDNA GPUs."""
