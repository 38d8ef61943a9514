"""Several GPUs of one job: aligning their traces, and matching their collectives."""
