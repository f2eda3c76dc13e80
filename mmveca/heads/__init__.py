"""The necks, heads and losses that a config selects with `type=`."""
