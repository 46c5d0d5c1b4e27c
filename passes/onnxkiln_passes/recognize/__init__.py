"""Rules that find composites where an exporter spelled them out. They match canonical IR."""

from . import activations, attention, norms

RULES = (*norms.RULES, *activations.RULES, *attention.RULES)
