"""Pure rules that turn descriptions of the inputs into a plan. No I/O, no Beam."""
