"""The engine as a step source: a graph's plans, costs, warnings and replays."""
