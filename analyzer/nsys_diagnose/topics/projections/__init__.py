"""The job on another GPU, at another batch size or on more GPUs, as transforms of the replay."""

from nsys_diagnose.topics.projections import small_batch

RULES = (small_batch.RULE,)
