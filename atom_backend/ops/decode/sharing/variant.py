"""Designs that await a measurement. All but the last two are macros of the Hopper kernels."""

VARIANT: dict[str, float] = {
    "COMBINE_BLOCKS": 1,  # that fit an SM, in a plan that shares prefixes
    "NEAR_WAITS": 0,  # keeps the barriers' retry loops in line, and not behind the bundled body
    "PLAIN_FIRST": 0,  # starts the plain body without asking, and lets its producer find that the step is bundled
    "KEEPS_CARVEOUT": 0,  # the combine leaves the SM's shared memory as the main kernel had it
    "EVEN_SPLITS": 0,  # each split of a bundle takes its share of the shared tiles, and of the members' own
    "OWN_AHEAD": 0,  # tiles by which keys that one worker reads are fetched into L2 ahead of their loads
    "SHARED_AHEAD": 0,  # and those that several read
    "APART": 0,  # members' own keys go to other workers, which run the plain body; see apart.py
    "WIDE_COST": 1.4,  # then, what a bundle's tile costs in plain ones
    "APART_SLACK": 0.1,  # and how much more if bundles do not walk their keys in step
}
