"""`diagnose` joins why an op got its precision, what that did to the numbers, and what came next.

It reads the replays of a step source, in which each tensor is compared with a float32 reference.

trails, scales    follow damage back to its source; find the loss scales that fit
verdicts          take the first verdict that fits
search, fix       try other settings until a replay is healthy
layer_errors      measure what a recipe does to one layer
quantization      judge a step under its recipe, and try other recipes
recipe_table      compare recipes, layer by layer
wording, report   say it
"""
