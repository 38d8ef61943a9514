"""How full the GPUs' memory is, what fills it, and what running out of it costs."""

from nsys_diagnose.topics.memory import pressure

RULES = (pressure.RULE,)
