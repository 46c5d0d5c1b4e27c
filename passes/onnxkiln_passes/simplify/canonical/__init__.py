"""Rules that bring equal programs to one spelling, which every other pass relies on."""

from . import arithmetic, movement, products

RULES = (*movement.RULES, *arithmetic.RULES, *products.RULES)
