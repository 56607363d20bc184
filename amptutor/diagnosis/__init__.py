"""`diagnose` joins why an op got its precision, what that did to the numbers, and what came next.

It reads the replays of a step source, in which each tensor is compared with a float32 reference.

trails, scales    follow damage back to its source; find the loss scales that fit
verdicts          take the first verdict that fits
search, fix       try other settings until a replay is healthy
wording, report   say it
"""
